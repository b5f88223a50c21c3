//! `thawbox serve`: wires a node together and runs it until it is told to stop.

use std::fs::{DirBuilder, File};
use std::io::{Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use prometheus::IntGauge;
use tokio::net::TcpListener;

use tokio_util::sync::CancellationToken;

use super::config::Settings;
use super::signals::Signals;
use super::standby;
use crate::api::{Certificate, Server};
use crate::catalog::{Catalog, Location, Registration};
use crate::fleet::{self, BaseSource, Fleet};
use crate::guest::initramfs::agent_archive;
use crate::net::{Authority, Egress};
use crate::sandbox::{Host, Memory, host_memory};
use crate::store::{Bucket, CacheConfig};
use crate::units::MIB;
use crate::usage::Meter;
use crate::vault::Vault;
use crate::volume::{Space, Volumes};
use crate::{api, telemetry, vmm};

/// How long replies that are under way get once the last sandbox has left.
const LAST_REPLIES: Duration = Duration::from_secs(1);

pub fn run(settings: Settings) -> Result<ExitCode> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "a node must run as root, to mount volumes and make network namespaces"
    );
    telemetry::start_logging(settings.log_format).context("THAWBOX_LOG")?;
    // Every sandbox, and every connection to one, takes several files.
    let (_, most_files) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, most_files, most_files)?;
    // It costs time, and matters only where a key can be revoked.
    if settings.keys.services.iter().flatten().next().is_some() {
        crate::keys::wipe_freed_memory();
    }
    let runtime = tokio::runtime::Runtime::new()?;
    let ended = runtime.block_on(serve(settings));
    // An upload to a bucket that is away must not hold up the exit.
    runtime.shutdown_background();
    ended
}

async fn serve(settings: Settings) -> Result<ExitCode> {
    let mut signals = Signals::catch()?;

    let (_lock, home) = hold_data_dir(&settings.data_dir)?;
    if settings.require_kvm {
        tokio::select! {
            waited = standby::until_kvm_works(&settings) => waited?,
            _ = signals.next() => return Ok(ExitCode::SUCCESS),
        }
    }
    let certificate = settings.tls.clone().map(Certificate::load).transpose()?;
    let listener = bind(settings.listen).await?;
    let metrics = match settings.metrics_listen {
        Some(address) => Some(bind(address).await?),
        None => None,
    };
    let advertised = match &settings.advertise_url {
        Some(given) => given.clone(),
        None => peer_url(&settings, listener.local_addr()?).await?,
    };
    let fleet = tokio::select! {
        fleet = assemble(&settings, home, advertised) => Arc::new(fleet?),
        _ = signals.next() => return Ok(ExitCode::SUCCESS),
    };

    tokio::spawn(fleet.clone().watch_disk());
    tokio::spawn(crate::sandbox::host_memory::keep_returning());
    let closing = CancellationToken::new();
    let mut server = Server::new(api::router(fleet.clone()));
    if let Some(certificate) = certificate {
        server = server.with_tls(&certificate, api::unencrypted_router(fleet.clone()));
        tokio::spawn(certificate.follow_files());
    }
    if let Some(listener) = metrics {
        tracing::info!(address = %listener.local_addr()?, "serving metrics");
        tokio::spawn(Server::new(api::metrics_router()).serve(listener, closing.clone()));
    }
    announce(&settings, &listener)?;
    let server = tokio::spawn(server.serve(listener, closing.clone()));

    let base = BaseSource {
        dir: settings.base_image_dir,
        mirror: settings.debian_mirror,
    };
    let failure = tokio::select! {
        failure = fleet.run(&base) => Some(failure),
        never = fleet.provide_interpreter(&base), if settings.code_interpreter => match never {},
        _ = signals.next() => None,
    };
    tracing::info!("shutting down");
    let unsaved = fleet.leave(settings.shutdown_timeout).await;
    closing.cancel();
    let _ = tokio::time::timeout(LAST_REPLIES, server).await;

    if let Some(failure) = failure {
        bail!(failure);
    }
    let unsaved: Vec<_> = unsaved?.into_iter().map(String::from).collect();
    ensure!(
        unsaved.is_empty(),
        "could not save {} within --shutdown-timeout",
        unsaved.join(", ")
    );
    Ok(ExitCode::SUCCESS)
}

async fn assemble(settings: &Settings, home: String, url: String) -> Result<Fleet> {
    let in_data_dir = |name| settings.data_dir.join(name);
    // First of all, so that a start that goes no further still clears what a killed node left.
    let vms_dir = in_data_dir("vms");
    Host::clear_vms(&vms_dir).context("cannot end the VMs of this node's last run")?;
    let space = Space::new(in_data_dir("volumes"), settings.min_free_space)
        .context("cannot make the volumes' folder")?;
    let volumes = Volumes::mount(&in_data_dir("mnt"), Arc::new(space))
        .context("cannot mount the volumes, which need FUSE: `thawbox doctor` checks for it")?;

    let hypervisors = vmm::select(&settings.vmm).await?;
    if hypervisors.preferred().emulated() {
        ensure!(!settings.require_kvm, "this host's KVM has stopped working");
        ensure!(
            settings.listen.ip().is_loopback() || settings.allow_emulation,
            "this host has no usable KVM, and emulation is not a security boundary: listen on loopback, or pass --allow-emulation"
        );
        tracing::warn!("guests are emulated, which is slow and not a security boundary");
    }
    let agent = agent_archive()?;
    let catalog = Catalog::open(&settings.catalog)
        .await
        .map_err(|error| anyhow::anyhow!("{}: {error}", settings.catalog))?;
    let cache = CacheConfig {
        dir: in_data_dir("cache"),
        max_bytes: settings.cache_size,
    };
    let bucket = Bucket::connect(&settings.bucket)?;
    let store_shares_disk = bucket
        .directory()
        .is_some_and(|dir| volumes.space().holds(dir));
    let on_one_host = matches!(settings.catalog, Location::Sqlite(_));
    let (store, master, platform_key) = fleet::found(
        &catalog,
        bucket,
        &settings.master_key_file,
        on_one_host,
        cache,
    )
    .await?;
    store.set_key_policy(settings.keys.clone());
    store.set_memory_cache_size(settings.memory_cache_size);
    let registration = Registration {
        name: settings.node_name.clone(),
        home,
        holder: uuid::Uuid::now_v7().to_string(),
        url,
        fingerprints: hypervisors
            .all()
            .iter()
            .map(|hypervisor| hypervisor.fingerprint().clone())
            .collect(),
        lease: settings.lease,
    };

    let vault = Vault::new(catalog.clone(), store.clone(), platform_key, registration);
    let authority = Arc::new(Authority::new(&master)?);
    let records = Box::new(fleet::FleetRecords {
        catalog: catalog.clone(),
        store: store.clone(),
    });
    let host = Host {
        egress: Egress::new(
            &settings.node_name,
            settings.egress.clone(),
            authority.clone(),
            records,
        )?,
        node: settings.node_name.clone(),
        meter: Meter::new(catalog.clone(), vault.lease.clone()),
        vault: Arc::new(vault),
        catalog,
        store,
        store_shares_disk,
        volumes,
        memory: guest_memory(settings, hypervisors.preferred().extra_memory_mib()),
        hypervisors,
        agent,
        authority,
        vms_dir,
        retention: settings.retention.clone(),
    };
    let options = fleet::Options {
        pool_limit: settings.pool_limit,
        policy: settings.policy,
        gc_interval: settings.gc_interval,
        gc_grace: settings.gc_grace,
        network_log_retention: settings.egress_log_retention,
        audit_retention: settings.audit_retention,
        usage_interval: settings.usage_interval,
        domain: settings.domain.clone(),
    };
    let fleet = Fleet::new(host, &master, options)?;
    let admin_key = std::env::var_os("THAWBOX_ADMIN_KEY").filter(|key| !key.is_empty());
    fleet
        .ensure_admin_key(
            admin_key.map(|key| key.to_string_lossy().into()),
            &in_data_dir("admin.key"),
        )
        .await?;
    fleet.join().await?;
    Ok(fleet)
}

fn guest_memory(settings: &Settings, extra_mib: u32) -> Memory {
    let capacity_mib = settings.guest_capacity_mib();
    let gauge = |name, help| telemetry::register(IntGauge::new(name, help));
    gauge(
        "thawbox_memory_capacity_bytes",
        "Memory that sandboxes may reserve.",
    )
    .set((capacity_mib * MIB).cast_signed());
    let reserved = gauge(
        "thawbox_memory_reserved_bytes",
        "Memory that sandboxes have reserved.",
    );
    Memory::new(capacity_mib, extra_mib, reserved, host_memory::is_short)
}

/// Locks the data directory for as long as the file is open, and returns the id that it was given when first used.
fn hold_data_dir(dir: &Path) -> Result<(File, String)> {
    let holding = || -> std::io::Result<_> {
        DirBuilder::new().recursive(true).mode(0o700).create(dir)?;
        let mut file = File::options()
            .read(true)
            .append(true)
            .create(true)
            .open(dir.join("node.id"))?;
        if file.try_lock().is_err() {
            return Err(std::io::Error::other("another node is using it"));
        }
        let mut home = String::new();
        if file.read_to_string(&mut home)? == 0 {
            home = uuid::Uuid::now_v7().to_string();
            file.write_all(home.as_bytes())?;
        }
        Ok((file, home))
    };
    holding().with_context(|| format!("cannot use the data directory {}", dir.display()))
}

pub fn announce(settings: &Settings, listener: &TcpListener) -> Result<()> {
    let scheme = settings.tls.as_ref().map_or("http", |_| "https");
    let url = format!("{scheme}://{}", reachable(listener.local_addr()?));
    tracing::info!(node = settings.node_name, url, "listening");
    // Whoever started the node may not be reading.
    let _ = writeln!(std::io::stdout(), "listening on {url}");
    Ok(())
}

pub async fn bind(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}"))
}

/// A node that listens everywhere gives the address from which it reaches PostgreSQL.
async fn peer_url(settings: &Settings, mut address: SocketAddr) -> Result<String> {
    if let Location::Postgres(server) = &settings.catalog
        && address.ip().is_unspecified()
        && server.get_socket().is_none()
    {
        let finding = async {
            // Connecting it sends nothing.
            let socket = tokio::net::UdpSocket::bind((address.ip(), 0)).await?;
            socket
                .connect((
                    server.get_host().trim_matches(['[', ']']),
                    server.get_port(),
                ))
                .await?;
            socket.local_addr()
        };
        let own = finding
            .await
            .context("cannot tell where other nodes reach this one: give --advertise-url")?;
        address.set_ip(own.ip().to_canonical());
    }
    // Also with a certificate, since nodes would only encrypt everything twice.
    Ok(format!("http://{}", reachable(address)))
}

/// On the node's own host, loopback reaches one that listens everywhere.
fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() {
            Ipv4Addr::LOCALHOST.into()
        } else {
            Ipv6Addr::LOCALHOST.into()
        });
    }
    address
}
