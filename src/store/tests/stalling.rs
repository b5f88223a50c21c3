//! Who waits for whom while a request to the bucket has stalled.

use std::fmt;
use std::sync::Arc;
use std::thread;

use async_trait::async_trait;
use futures::channel::oneshot;
use futures::stream::BoxStream;
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta, ObjectStore,
    PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use parking_lot::Mutex;

use super::{MIB, page_of, read_page};
use crate::keys::MasterKey;
use crate::store::format::frame::FrameRef;
use crate::store::testing::{TestStore, noise};
use crate::store::{Bucket, CacheConfig, Image, PageIndex, Priority, Snapshot, Store};

/// Lets some reads pass, says when the next has come, and holds that one until it is released.
type Trap = (usize, oneshot::Sender<()>, oneshot::Receiver<()>);

#[derive(Debug)]
struct Stalling {
    files: LocalFileSystem,
    trap: Mutex<Option<Trap>>,
}

impl fmt::Display for Stalling {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.files.fmt(f)
    }
}

#[async_trait]
impl ObjectStore for Stalling {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        let due = |trap: &mut Trap| trap.0.checked_sub(1).map(|left| trap.0 = left).is_none();
        let trap = self.trap.lock().take_if(due);
        if let Some((_, caught, released)) = trap {
            caught.send(()).unwrap();
            let _ = released.await;
        }
        self.files.get_opts(path, options).await
    }

    async fn put_opts(&self, path: &Path, bytes: PutPayload, how: PutOptions) -> Result<PutResult> {
        self.files.put_opts(path, bytes, how).await
    }

    async fn put_multipart_opts(
        &self,
        path: &Path,
        options: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        self.files.put_multipart_opts(path, options).await
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        self.files.delete_stream(paths)
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        self.files.list(prefix)
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.files.list_with_delimiter(prefix).await
    }

    async fn copy_opts(&self, from: &Path, to: &Path, options: CopyOptions) -> Result<()> {
        self.files.copy_opts(from, to, options).await
    }
}

/// On a new node, prefetches pages 0 and 128 at `priority`. Reads `page` while the request after
/// the first `passing` is stalled, and so never returns if that read waits for it.
fn read_beside_a_stalled_prefetch(priority: Priority, passing: usize, page: u64) {
    let (test, bytes) = (TestStore::new(), noise(1, MIB));
    let root = test.write(None, &[(Image::Memory, &bytes)]).snapshot.root();
    let objects = Arc::new(Stalling {
        files: LocalFileSystem::new_with_prefix(test.bucket_dir()).unwrap(),
        trap: Mutex::default(),
    });
    let master = MasterKey::load(&test.dir.path().join("master.key")).unwrap();
    let cache = CacheConfig {
        dir: test.dir.path().join("other-cache"),
        max_bytes: 1 << 30,
    };
    let node = Store::open(Bucket::over(objects.clone()), master, test.fleet, cache);
    let node = futures::executor::block_on(node).unwrap();
    let snapshot = node.open_snapshot(root).unwrap();
    let frames = [0, 128].map(|page| frame_of(&snapshot, page));

    let ((caught, has_stalled), (release, released)) = (oneshot::channel(), oneshot::channel());
    *objects.trap.lock() = Some((passing, caught, released));
    thread::scope(|scope| {
        scope.spawn(|| priority.apply(|| node.frames.prefetch(frames).unwrap()));
        futures::executor::block_on(has_stalled).unwrap();
        assert!(read_page(&snapshot, page) == page_of(&bytes, page));
        drop(release);
    });
}

fn frame_of(snapshot: &Snapshot, page: u64) -> FrameRef {
    let snapshot = snapshot.version();
    let tree = &snapshot.contents.trees[&Image::Memory];
    let entries = snapshot.reader().entries(tree, [PageIndex(page)]);
    entries.unwrap()[0].unwrap().at.frame
}

#[test]
fn a_fault_does_not_wait_for_a_less_urgent_fetch_of_its_frame() {
    read_beside_a_stalled_prefetch(Priority::Collection, 0, 0);
}

#[test]
fn a_frame_that_has_arrived_is_read_while_the_rest_of_its_prefetch_has_stalled() {
    read_beside_a_stalled_prefetch(Priority::Fault, 1, 0);
}
