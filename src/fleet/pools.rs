//! What an operator sees of the warm pools, and sets for them.

use super::Fleet;
use crate::catalog::{PoolKey, PoolSize, Shape};
use crate::failure::Failure;
use crate::pool::PoolStatus;
use crate::template::Reference;

impl Fleet {
    /// This node's pools.
    pub async fn pools(&self) -> Result<Vec<PoolStatus>, Failure> {
        self.pools.refresh().await?;
        Ok(self.pools.status())
    }

    /// Sizes a pool on every node, and returns this node's.
    pub async fn set_pool(
        &self,
        template: &Reference,
        shape: Shape,
        size: PoolSize,
    ) -> Result<PoolStatus, Failure> {
        let key = PoolKey {
            template: template.to_string(),
            shape: self.release(template).await?.fit(shape),
        };
        self.catalog().set_pool_size(&key, size).await?;
        self.pools.reconsider();
        let status = self.pools().await?.into_iter().find(|pool| pool.key == key);
        status.ok_or_else(|| Failure::not_found("pool of", template))
    }
}
