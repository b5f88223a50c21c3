//! Lists and their cursors. A cursor holds the list's name and the last key seen.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::limits;
use crate::catalog::Window;
use crate::failure::Failure;

const DEFAULT_LIMIT: u32 = 100;
const LARGEST_LIMIT: u32 = 1000;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct Paging {
    /// The `next_cursor` of the page before.
    pub cursor: Option<String>,
    /// 100 if absent or 0, and capped at 1,000.
    pub limit: Option<i64>,
}

#[derive(Serialize, ToSchema)]
pub struct List<T> {
    data: Vec<T>,
    next_cursor: Option<String>,
}

/// One page of the list `name`, as it was asked for.
pub struct Pager {
    name: &'static str,
    pub last_key: Option<String>,
    pub limit: u32,
}

fn cursor_prefix(list: &str) -> String {
    format!("pc1_{}.", BASE64.encode(list))
}

impl Paging {
    pub fn of(self, name: &'static str) -> Result<Pager, Failure> {
        let limit = match limits::number("limit", self.limit.unwrap_or(0), 0..=65535)? {
            0 => DEFAULT_LIMIT,
            limit => LARGEST_LIMIT.min(limit),
        };
        let key_in = |cursor: &str| {
            String::from_utf8(
                BASE64
                    .decode(cursor.strip_prefix(&cursor_prefix(name))?)
                    .ok()?,
            )
            .ok()
            // No key has one, and PostgreSQL takes no such text.
            .filter(|key| !key.contains('\0'))
        };
        let last_key = self.cursor.map(|cursor| {
            key_in(&cursor).ok_or_else(|| Failure::invalid("cursor", "it is not from this list"))
        });
        Ok(Pager {
            name,
            last_key: last_key.transpose()?,
            limit,
        })
    }
}

impl Pager {
    /// One item more than the page, which shows whether another page follows.
    pub fn window(&self) -> Window {
        Window {
            before: self.last_key.clone(),
            limit: self.limit + 1,
        }
    }

    /// `more` says that items follow, even if there are no more here than fit.
    pub fn page<R, T: From<R>>(
        &self,
        mut items: Vec<R>,
        more: bool,
        key: impl Fn(&R) -> String,
    ) -> List<T> {
        let more = more || items.len() > self.limit as usize;
        items.truncate(self.limit as usize);
        let next_cursor = items
            .last()
            .filter(|_| more)
            .map(|last| cursor_prefix(self.name) + &BASE64.encode(key(last)));
        List {
            data: items.into_iter().map(T::from).collect(),
            next_cursor,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cursor_whose_key_holds_a_nul_is_from_no_list() {
        let is_taken = |key: &str| {
            let cursor = Some(cursor_prefix("list") + &BASE64.encode(key));
            Paging {
                cursor,
                limit: None,
            }
            .of("list")
            .is_ok()
        };
        assert!(is_taken("ab") && !is_taken("a\0b"));
    }
}
