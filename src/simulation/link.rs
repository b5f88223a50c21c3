//! A process's way to the catalog and the bucket, and all that goes wrong on it.
//!
//! A call takes a while to arrive and its reply a while to return, now and then a very long one.
//! Either may be lost, and a write that its sender has given up on may still arrive.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use async_trait::async_trait;
use futures::stream::BoxStream;
use futures::{FutureExt, StreamExt, stream};
use object_store::memory::InMemory;
use object_store::path::Path;
use object_store::{
    CopyOptions, Error, GetOptions, GetResult, ListResult, MultipartUpload, ObjectMeta,
    ObjectStore, ObjectStoreExt, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use parking_lot::Mutex;

use super::process::COLLECTOR;
use super::scheduler::{Owner, Pause};
use super::world::World;
use crate::catalog::{CatalogError, Faults};

/// How often things go wrong. Each seed has its own.
#[derive(Clone, Copy)]
pub struct Weather {
    /// One message in this many is lost.
    pub lost: u64,
    /// One in this many is slow, and a tenth of those are very slow.
    pub slow: u64,
}

impl Weather {
    pub const CALM: Self = Self {
        lost: u64::MAX,
        slow: u64::MAX,
    };
}

#[derive(Clone, Copy)]
pub enum Service {
    Catalog,
    Bucket,
}

#[derive(Clone)]
pub struct Link {
    world: Arc<World>,
    /// Until when each service cannot be reached.
    cut_until: Arc<Mutex<[Duration; 2]>>,
}

/// A message that never arrived.
struct Lost;

impl From<Lost> for Error {
    fn from(_: Lost) -> Self {
        Self::Generic {
            store: "simulated",
            source: "it does not answer".into(),
        }
    }
}

pub fn unanswered() -> CatalogError {
    sqlx::Error::Io(io::ErrorKind::TimedOut.into()).into()
}

impl Link {
    pub fn new(world: Arc<World>) -> Self {
        let cut_until = Arc::default();
        Self { world, cut_until }
    }

    pub fn cut(&self, service: Service, until: Duration) {
        self.cut_until.lock()[service as usize] = until;
    }

    fn carry(&self, service: Service, mut pause: Pause) -> Result<(), Lost> {
        let (world, weather) = (&self.world, *self.world.weather.lock());
        let cut = world.scheduler.now() < self.cut_until.lock()[service as usize];
        let lost = cut || world.dice.one_in(weather.lost);
        pause.span = world
            .dice
            .millis(match lost || world.dice.one_in(weather.slow) {
                true if !lost && world.dice.one_in(10) => 300..2000,
                true => 50..300,
                false => 0..3,
            });
        pause.what += if lost { " (lost)" } else { "" };
        world.scheduler.pause(pause);
        if lost { Err(Lost) } else { Ok(()) }
    }

    fn send(&self, service: Service, what: String, fetching: bool) -> Result<(), Lost> {
        let pause = Pause {
            what,
            sent: self.world.dice.one_in(2),
            fetching,
            ..Pause::default()
        };
        self.carry(service, pause)
    }

    fn reply(&self, service: Service) -> Result<(), Lost> {
        let what = "reply".into();
        let reply = self.carry(
            service,
            Pause {
                what,
                ..Pause::default()
            },
        );
        reply.inspect_err(|_| self.world.saw("a reply was lost"))
    }

    /// The bucket in memory answers at once.
    fn read<T>(
        &self,
        what: String,
        fetching: bool,
        read: impl Future<Output = Result<T>>,
    ) -> Result<T> {
        self.send(Service::Bucket, what, fetching)?;
        read.now_or_never().unwrap()
    }

    fn write<T>(
        &self,
        what: String,
        write: impl FnOnce(&InMemory) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let world = self.world.clone();
        if let Err(lost) = self.send(Service::Bucket, what.clone(), false) {
            if world.dice.one_in(2) {
                self.world
                    .scheduler
                    .spawn(format!("late {what}"), Owner::World, async move {
                        world.scheduler.sleep(world.dice.millis(0..4000));
                        world.saw("a request to the bucket landed late");
                        let _ = write(&world.objects);
                    });
            }
            return Err(lost.into());
        }
        let answer = write(&world.objects);
        self.reply(Service::Bucket)?;
        answer
    }
}

/// Notes are named by the real time.
fn describe(verb: &str, path: &Path) -> String {
    let path = path.as_ref();
    format!(
        "{verb} {}",
        if path.starts_with("notes") {
            "a note"
        } else {
            path
        }
    )
}

#[async_trait]
impl Faults for Link {
    async fn before(&self) -> Result<(), CatalogError> {
        // Packs stay condemned for only a few calls, which by chance alone no commit would hit.
        let world = &self.world;
        let lingering = world.scheduler.is_running(COLLECTOR) && world.dice.one_in(2);
        if lingering && !world.catalog.condemned_packs().await?.is_empty() {
            world.scheduler.sleep(world.dice.millis(200..1500));
        }
        let sent = self.send(Service::Catalog, "catalog".into(), false);
        sent.map_err(|Lost| unanswered())
    }

    async fn after(&self) -> Result<(), CatalogError> {
        self.reply(Service::Catalog).map_err(|Lost| unanswered())
    }
}

#[async_trait]
impl ObjectStore for Link {
    async fn get_opts(&self, path: &Path, options: GetOptions) -> Result<GetResult> {
        // A root is fetched under no claim, but a key may be.
        let fetching = !path.as_ref().starts_with("roots");
        self.read(
            describe("get", path),
            fetching,
            self.world.objects.get_opts(path, options),
        )
    }

    async fn put_opts(&self, path: &Path, bytes: PutPayload, _: PutOptions) -> Result<PutResult> {
        let (what, path) = (describe("put", path), path.clone());
        self.write(what, move |objects| {
            objects.put(&path, bytes).now_or_never().unwrap()
        })
    }

    fn delete_stream(
        &self,
        paths: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        let link = self.clone();
        let delete = move |path: Result<Path>| {
            let path = path?;
            link.write(describe("delete", &path), move |objects| {
                objects.delete(&path).now_or_never().unwrap()?;
                Ok(path)
            })
        };
        paths.map(delete).boxed()
    }

    fn list(&self, prefix: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        let listing = async { Ok(self.world.objects.list(prefix).collect::<Vec<_>>().await) };
        let listed = self.read("list".into(), false, listing);
        // It may be long out of date when it arrives.
        let listed = listed.and_then(|listed| Ok(self.reply(Service::Bucket).map(|()| listed)?));
        stream::iter(listed.unwrap_or_else(|error| vec![Err(error)])).boxed()
    }

    async fn list_with_delimiter(&self, prefix: Option<&Path>) -> Result<ListResult> {
        self.read(
            "list".into(),
            false,
            self.world.objects.list_with_delimiter(prefix),
        )
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        unreachable!("the store writes objects whole")
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        unreachable!("the store copies no object")
    }
}

impl fmt::Display for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a simulated link")
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
