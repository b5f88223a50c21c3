//! A node's options, from flags, `THAWBOX_*` variables and a TOML file, in that order of rank.
//!
//! Each value has one parser, whichever way it came, and nothing here touches the data directory.

use std::net::{Ipv4Addr, SocketAddr};
use std::num::{NonZeroU16, NonZeroU32};
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::builder::BoolishValueParser;
use serde::Deserialize;
use url::Url;

use super::toml_file;
use super::values::{
    self, AddressRange, CatalogUrl, HttpUrl, LeaseLength, NodeName, Percent, Period, Resolver,
    Size, StoreUrl, Tiers, Timeout, UsageInterval,
};
use crate::api::CertificateFiles;
use crate::catalog::{IdleAction, Location, Policy};
use crate::net::EgressSettings;
use crate::sandbox::{DEFAULT_RETENTION, Retention};
use crate::units::MIB;
use crate::{store, telemetry, template, vmm};

#[derive(Debug, Clone)]
pub struct Settings {
    pub listen: SocketAddr,
    pub tls: Option<CertificateFiles>,
    pub domain: Option<String>,
    /// Has no final slash.
    pub advertise_url: Option<String>,
    /// Absolute, as are the paths below, but for those in `vmm`.
    pub data_dir: PathBuf,
    pub bucket: store::BucketConfig,
    pub catalog: Location,
    pub master_key_file: PathBuf,
    pub node_name: String,
    pub vmm: vmm::Options,
    pub allow_emulation: bool,
    pub require_kvm: bool,
    pub egress: EgressSettings,
    pub egress_log_retention: Duration,
    pub cache_size: u64,
    pub memory_cache_size: u64,
    pub min_free_space: u64,
    pub guest_memory: Option<u64>,
    pub memory_overcommit_percent: u64,
    pub pool_limit: u32,
    pub lease: Duration,
    pub policy: Policy,
    pub retention: Retention,
    /// Zero turns collection off.
    pub gc_interval: Duration,
    pub gc_grace: Duration,
    pub audit_retention: Duration,
    pub usage_interval: Duration,
    pub keys: store::KeyPolicy,
    pub shutdown_timeout: Duration,
    pub base_image_dir: PathBuf,
    pub debian_mirror: String,
    pub code_interpreter: bool,
    pub metrics_listen: Option<SocketAddr>,
    pub log_format: telemetry::LogFormat,
}

impl Settings {
    /// What sandboxes may reserve.
    pub fn guest_capacity_mib(&self) -> u64 {
        let real = self
            .guest_memory
            .unwrap_or_else(crate::sandbox::host_memory::for_guests);
        real / MIB * self.memory_overcommit_percent / 100
    }
}

#[derive(Debug, Default, clap::Args, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeOptions {
    /// A TOML file with any of these options, named like `data_dir`
    #[arg(long, env = "THAWBOX_CONFIG", value_name = "FILE")]
    #[serde(skip)]
    config: Option<PathBuf>,
    /// The API's address; port 0 picks a free one [default: 127.0.0.1:7070]
    #[arg(long, env = "THAWBOX_LISTEN", value_name = "ADDR")]
    listen: Option<SocketAddr>,
    /// Serve HTTPS with this PEM chain, the node's own certificate first; it is read again when it changes
    #[arg(long, env = "THAWBOX_TLS_CERT", value_name = "FILE")]
    tls_cert: Option<PathBuf>,
    /// That certificate's private key, as PEM
    #[arg(long, env = "THAWBOX_TLS_KEY", value_name = "FILE")]
    tls_key: Option<PathBuf>,
    /// Every name under this one leads to the fleet, which gives each sandbox's port its own; it may end in :PORT
    #[arg(long, env = "THAWBOX_DOMAIN", value_name = "NAME")]
    domain: Option<values::Domain>,
    /// Where other nodes reach this one [default: from --listen]
    #[arg(long, env = "THAWBOX_ADVERTISE_URL", value_name = "URL")]
    advertise_url: Option<HttpUrl>,
    /// This node's own folder [default: /var/lib/thawbox]
    #[arg(long, env = "THAWBOX_DATA_DIR", value_name = "DIR")]
    data_dir: Option<PathBuf>,
    /// file:///DIR or s3://BUCKET/PREFIX [default: `store` in the data directory]
    #[arg(long, env = "THAWBOX_STORE", value_name = "URL")]
    store: Option<StoreUrl>,
    /// sqlite://FILE or postgres://USER:PASSWORD@HOST/DATABASE [default: `catalog.db` in the data directory]
    #[arg(long, env = "THAWBOX_CATALOG", value_name = "URL")]
    #[arg(hide_env_values = true, value_parser = values::CatalogUrlParser)]
    catalog: Option<CatalogUrl>,
    /// Created if the store is empty and the catalog is SQLite [default: `master.key` in the data directory]
    #[arg(long, env = "THAWBOX_MASTER_KEY_FILE", value_name = "FILE")]
    master_key_file: Option<PathBuf>,
    /// Unique in the fleet [default: the host's name]
    #[arg(long, env = "THAWBOX_NODE_NAME", value_name = "NAME")]
    node_name: Option<NodeName>,
    /// The hypervisor [default: auto]
    #[arg(long, env = "THAWBOX_VMM")]
    vmm: Option<vmm::Choice>,
    /// A Firecracker binary; repeat it, or use commas, for several versions [default: on PATH]
    #[arg(
        long,
        env = "THAWBOX_FIRECRACKER",
        value_name = "FILE",
        value_delimiter = ','
    )]
    #[serde(default, deserialize_with = "values::one_or_many")]
    firecracker: Option<Vec<PathBuf>>,
    /// The jailer of each Firecracker [default: beside it, or on PATH]
    #[arg(
        long,
        env = "THAWBOX_JAILER",
        value_name = "FILE",
        value_delimiter = ','
    )]
    #[serde(default, deserialize_with = "values::one_or_many")]
    jailer: Option<Vec<PathBuf>>,
    /// A Firecracker CPU template, which lets snapshots move between CPU models
    #[arg(long, env = "THAWBOX_CPU_TEMPLATE", value_name = "FILE")]
    cpu_template: Option<PathBuf>,
    /// The first of the user ids that VMs run as [default: 1900000000]
    #[arg(long, env = "THAWBOX_FIRST_VM_UID", value_name = "UID")]
    first_vm_uid: Option<NonZeroU32>,
    /// A VM's disk traffic in a second; 0 is no limit [default: 512MiB]
    #[arg(long, env = "THAWBOX_DISK_RATE_LIMIT", value_name = "SIZE")]
    disk_rate_limit: Option<Size>,
    /// A VM's disk requests in a second; 0 is no limit [default: 20000]
    #[arg(long, env = "THAWBOX_DISK_IOPS_LIMIT", value_name = "COUNT")]
    disk_iops_limit: Option<u64>,
    /// A VM's network traffic in a second, each way; 0 is no limit [default: 256MiB]
    #[arg(long, env = "THAWBOX_NETWORK_RATE_LIMIT", value_name = "SIZE")]
    network_rate_limit: Option<Size>,
    /// Let a node without KVM listen beyond loopback; emulation is not a security boundary
    #[arg(long, env = "THAWBOX_ALLOW_EMULATION", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    allow_emulation: Option<bool>,
    /// Without KVM, join no fleet and fail /readyz with the reason, whatever else is set
    #[arg(long, env = "THAWBOX_REQUIRE_KVM", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    require_kvm: Option<bool>,
    /// A resolver for guests' lookups; repeat it, or use commas, for several [default: the host's]
    #[arg(long, env = "THAWBOX_DNS", value_name = "ADDR", value_delimiter = ',')]
    #[serde(default, deserialize_with = "values::one_or_many")]
    dns: Option<Vec<Resolver>>,
    /// A private range that policies may allow, with or without :PORT; may be repeated
    #[arg(
        long,
        env = "THAWBOX_EGRESS_OPEN",
        value_name = "CIDR",
        value_delimiter = ','
    )]
    #[serde(default, deserialize_with = "values::one_or_many")]
    egress_open: Option<Vec<AddressRange>>,
    /// A range that no policy can allow, with or without :PORT; may be repeated
    #[arg(
        long,
        env = "THAWBOX_EGRESS_CLOSED",
        value_name = "CIDR",
        value_delimiter = ','
    )]
    #[serde(default, deserialize_with = "values::one_or_many")]
    egress_closed: Option<Vec<AddressRange>>,
    /// Let policies allow port 25
    #[arg(long, env = "THAWBOX_EGRESS_SMTP", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    egress_smtp: Option<bool>,
    /// Roots in PEM by which the gateway verifies servers, beside the host's
    #[arg(long, env = "THAWBOX_EGRESS_CA_FILE", value_name = "FILE")]
    egress_ca_file: Option<PathBuf>,
    /// The most connections that a sandbox has open [default: 512]
    #[arg(long, env = "THAWBOX_EGRESS_CONNECTIONS", value_name = "COUNT")]
    egress_connections: Option<NonZeroU16>,
    /// A sandbox's log entries in a minute: for connections, for lookups and for refusals [default: 300]
    #[arg(long, env = "THAWBOX_EGRESS_LOG_ENTRIES", value_name = "COUNT")]
    egress_log_entries: Option<NonZeroU32>,
    /// How long the network log keeps an entry [default: 7d]
    #[arg(long, env = "THAWBOX_EGRESS_LOG_RETENTION", value_name = "DURATION")]
    egress_log_retention: Option<Timeout>,
    /// The S3 service, if not Amazon's [default: $AWS_ENDPOINT_URL]
    #[arg(long, env = "THAWBOX_S3_ENDPOINT", value_name = "URL")]
    s3_endpoint: Option<HttpUrl>,
    /// The bucket's region [default: $AWS_REGION]
    #[arg(long, env = "THAWBOX_S3_REGION", value_name = "REGION")]
    s3_region: Option<String>,
    /// Put the bucket in the host name, not the path
    #[arg(long, env = "THAWBOX_S3_VIRTUAL_HOSTED", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    s3_virtual_hosted: Option<bool>,
    /// The most that the page cache holds [default: 10GiB]
    #[arg(long, env = "THAWBOX_CACHE_SIZE", value_name = "SIZE")]
    cache_size: Option<Size>,
    /// The most memory that holds pages ready to be read [default: 1/64 of the host's]
    #[arg(long, env = "THAWBOX_MEMORY_CACHE_SIZE", value_name = "SIZE")]
    memory_cache_size: Option<Size>,
    /// The free space below which the node starts to give way [default: 1GiB]
    #[arg(long, env = "THAWBOX_MIN_FREE_SPACE", value_name = "SIZE")]
    min_free_space: Option<Size>,
    /// The memory that is there for guests [default: the host's, less 5% and at least 1GiB]
    #[arg(long, env = "THAWBOX_GUEST_MEMORY", value_name = "SIZE")]
    guest_memory: Option<Size>,
    /// How many times over that memory is reserved; above 1, guests can be killed [default: 1]
    #[arg(long, env = "THAWBOX_MEMORY_OVERCOMMIT", value_name = "RATIO")]
    memory_overcommit: Option<Percent>,
    /// The most warm VMs in all of this node's pools; 0 turns them off [default: 64]
    #[arg(long, env = "THAWBOX_POOL_LIMIT", value_name = "COUNT")]
    pool_limit: Option<u32>,
    /// How long guests run on without the catalog, and so how long a failover takes [default: 45s]
    #[arg(long, env = "THAWBOX_LEASE", value_name = "DURATION")]
    lease: Option<LeaseLength>,
    /// How often a sandbox is checkpointed, unless its create says; 0s is never [default: 1m]
    #[arg(long, env = "THAWBOX_CHECKPOINT_INTERVAL", value_name = "DURATION")]
    checkpoint_interval: Option<Period>,
    /// Which of those are kept, in tiers of EVERY:KEEP [default: all:15m,1m:1h,1h:1d,1d:7d]
    #[arg(long, env = "THAWBOX_CHECKPOINT_RETENTION", value_name = "TIERS")]
    checkpoint_retention: Option<Tiers>,
    /// When an unused sandbox is suspended, unless its create says; 0s is never [default: 15m]
    #[arg(long, env = "THAWBOX_IDLE_TIMEOUT", value_name = "DURATION")]
    idle_timeout: Option<Period>,
    /// How often the fleet collects garbage; 0s is never from this node [default: 10m]
    #[arg(long, env = "THAWBOX_GC_INTERVAL", value_name = "DURATION")]
    gc_interval: Option<Period>,
    /// How long what was deleted stays in the bucket [default: 1h]
    #[arg(long, env = "THAWBOX_GC_GRACE", value_name = "DURATION")]
    gc_grace: Option<Period>,
    /// How long the audit log keeps an entry [default: 90d]
    #[arg(long, env = "THAWBOX_AUDIT_RETENTION", value_name = "DURATION")]
    audit_retention: Option<Timeout>,
    /// How often usage goes to the catalog, and so how much goes unbilled when the node dies [default: 15s]
    #[arg(long, env = "THAWBOX_USAGE_INTERVAL", value_name = "DURATION")]
    usage_interval: Option<UsageInterval>,
    /// A Vault, OpenBao or KMS that tenants may keep their own keys in; repeat it, or use commas [default: none]
    #[arg(
        long,
        env = "THAWBOX_KEY_SERVICE",
        value_name = "URL",
        value_delimiter = ','
    )]
    #[serde(default, deserialize_with = "values::one_or_many")]
    key_service: Option<Vec<values::KeyServiceUrl>>,
    /// How often a node asks whether each key that it holds is revoked [default: 30s]
    #[arg(long, env = "THAWBOX_KEY_CHECK_INTERVAL", value_name = "DURATION")]
    key_check_interval: Option<Timeout>,
    /// How long sandboxes then get to be suspended, before they are killed [default: 1m]
    #[arg(long, env = "THAWBOX_KEY_REVOCATION_TIMEOUT", value_name = "DURATION")]
    key_revocation_timeout: Option<Timeout>,
    /// How long SIGTERM may spend moving and saving sandboxes [default: 80s]
    #[arg(long, env = "THAWBOX_SHUTDOWN_TIMEOUT", value_name = "DURATION")]
    shutdown_timeout: Option<Timeout>,
    /// Where the template `base` is built [default: `base-image` in the data directory]
    #[arg(long, env = "THAWBOX_BASE_IMAGE_DIR", value_name = "DIR")]
    base_image_dir: Option<PathBuf>,
    /// Where the template `base` comes from [default: Debian's own mirror]
    #[arg(long, env = "THAWBOX_DEBIAN_MIRROR", value_name = "URL")]
    debian_mirror: Option<String>,
    /// Give the fleet the shared template `code-interpreter-v1`, if it has none
    #[arg(long, env = "THAWBOX_CODE_INTERPRETER", value_name = "BOOL")]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    code_interpreter: Option<bool>,
    /// A second address, which serves only /metrics and asks for no key
    #[arg(long, env = "THAWBOX_METRICS_LISTEN", value_name = "ADDR")]
    metrics_listen: Option<SocketAddr>,
    /// [default: text on a terminal, else json]
    #[arg(long, env = "THAWBOX_LOG_FORMAT", value_name = "FORMAT")]
    log_format: Option<telemetry::LogFormat>,
}

impl NodeOptions {
    pub fn resolve(self) -> Result<Settings> {
        let file = match &self.config {
            Some(path) => {
                toml_file::read(path).with_context(|| format!("cannot use {}", path.display()))?
            }
            None => Self::default(),
        };
        macro_rules! given {
            ($option:ident) => {
                self.$option.or(file.$option)
            };
        }

        let data_dir = given!(data_dir).unwrap_or("/var/lib/thawbox".into());
        let data_dir = path::absolute(data_dir).context("`data_dir` is not a path")?;
        let place = |option: &str, given: Option<PathBuf>, default: &str| match given {
            Some(path) => path::absolute(path).with_context(|| format!("`{option}` is not a path")),
            None => Ok(data_dir.join(default)),
        };
        let url = match given!(store) {
            Some(url) => url.0,
            None => directory_url(&data_dir.join("store"))?,
        };
        let node_name = given!(node_name).map_or_else(host_name, Ok)?;
        let tls = match (given!(tls_cert), given!(tls_key)) {
            (Some(chain), Some(key)) => Some(CertificateFiles {
                chain: place("tls_cert", Some(chain), "")?,
                key: place("tls_key", Some(key), "")?,
            }),
            (None, None) => None,
            _ => bail!("give both --tls-cert and --tls-key, which may name one file, or neither"),
        };
        let usual = vmm::Options::default();
        let vmm = vmm::Options {
            choice: given!(vmm).unwrap_or(usual.choice),
            firecracker: given!(firecracker).unwrap_or_default(),
            jailer: given!(jailer).unwrap_or_default(),
            cpu_template: given!(cpu_template),
            first_uid: given!(first_vm_uid).map_or(usual.first_uid, u32::from),
            limits: vmm::Limits {
                disk_bytes_per_second: given!(disk_rate_limit)
                    .map_or(usual.limits.disk_bytes_per_second, |size| size.0),
                disk_operations_per_second: given!(disk_iops_limit)
                    .unwrap_or(usual.limits.disk_operations_per_second),
                network_bytes_per_second: given!(network_rate_limit)
                    .map_or(usual.limits.network_bytes_per_second, |size| size.0),
            },
        };
        let catalog = match given!(catalog).map(|url| url.0) {
            Some(Location::Sqlite(file)) => Location::Sqlite(place("catalog", Some(file), "")?),
            Some(postgres) => postgres,
            None => Location::Sqlite(data_dir.join("catalog.db")),
        };
        let (usual, services) = (store::KeyPolicy::default(), given!(key_service));
        let keys = store::KeyPolicy {
            services: Some(services.into_iter().flatten().map(|url| url.0).collect()),
            check_interval: given!(key_check_interval).map_or(usual.check_interval, |t| t.0),
            revocation_timeout: given!(key_revocation_timeout)
                .map_or(usual.revocation_timeout, |t| t.0),
        };
        let minutes = |given: Option<Period>, default| {
            given.map_or(Duration::from_mins(default), |period| period.0)
        };
        let ranges = |given: Option<Vec<AddressRange>>| {
            given.into_iter().flatten().map(|range| range.0).collect()
        };
        let egress = EgressSettings {
            resolvers: given!(dns)
                .into_iter()
                .flatten()
                .map(|server| server.0)
                .collect(),
            open: ranges(given!(egress_open)),
            closed: ranges(given!(egress_closed)),
            smtp: given!(egress_smtp).unwrap_or(false),
            ca_file: given!(egress_ca_file),
            connections: given!(egress_connections).map_or(512, |count| count.get().into()),
            log_entries: given!(egress_log_entries).map_or(300, u32::from),
        };
        Ok(Settings {
            egress,
            egress_log_retention: given!(egress_log_retention)
                .map_or(Duration::from_hours(7 * 24), |kept| kept.0),
            listen: given!(listen).unwrap_or((Ipv4Addr::LOCALHOST, 7070).into()),
            tls,
            domain: given!(domain).map(|domain| domain.0),
            advertise_url: given!(advertise_url).map(|url| url.0),
            bucket: store::BucketConfig {
                url,
                s3_endpoint: given!(s3_endpoint).map(|url| url.0),
                s3_region: given!(s3_region),
                s3_virtual_hosted: given!(s3_virtual_hosted).unwrap_or(false),
            },
            catalog,
            master_key_file: place("master_key_file", given!(master_key_file), "master.key")?,
            node_name: node_name.0,
            vmm,
            allow_emulation: given!(allow_emulation).unwrap_or(false),
            require_kvm: given!(require_kvm).unwrap_or(false),
            cache_size: given!(cache_size).map_or(10 * 1024 * MIB, |size| size.0),
            memory_cache_size: given!(memory_cache_size)
                .map_or_else(crate::sandbox::host_memory::for_cache, |size| size.0),
            min_free_space: given!(min_free_space).map_or(1024 * MIB, |size| size.0),
            guest_memory: given!(guest_memory).map(|size| size.0),
            memory_overcommit_percent: given!(memory_overcommit).map_or(100, |ratio| ratio.0),
            pool_limit: given!(pool_limit).unwrap_or(64),
            lease: given!(lease).map_or(Duration::from_secs(45), |lease| lease.0),
            policy: Policy {
                checkpoint_interval: minutes(given!(checkpoint_interval), 1),
                idle_timeout: minutes(given!(idle_timeout), 15),
                idle_action: IdleAction::Suspend,
            },
            retention: given!(checkpoint_retention)
                .map_or_else(|| DEFAULT_RETENTION.parse(), |tiers| Ok(tiers.0))?,
            gc_interval: minutes(given!(gc_interval), 10),
            gc_grace: minutes(given!(gc_grace), 60),
            audit_retention: given!(audit_retention).map_or(Duration::from_hours(90 * 24), |t| t.0),
            usage_interval: given!(usage_interval).map_or(Duration::from_secs(15), |t| t.0),
            keys,
            shutdown_timeout: given!(shutdown_timeout).map_or(Duration::from_secs(80), |t| t.0),
            base_image_dir: place("base_image_dir", given!(base_image_dir), "base-image")?,
            debian_mirror: given!(debian_mirror).unwrap_or(template::base::DEFAULT_MIRROR.into()),
            code_interpreter: given!(code_interpreter).unwrap_or(false),
            metrics_listen: given!(metrics_listen),
            log_format: given!(log_format).unwrap_or_else(default_log_format),
            data_dir,
        })
    }
}

pub fn directory_url(directory: &Path) -> Result<String> {
    let url = Url::from_file_path(directory);
    let url = url.map_err(|()| anyhow!("{} is not an absolute path", directory.display()))?;
    Ok(url.into())
}

fn host_name() -> Result<NodeName> {
    let name = nix::unistd::gethostname().context("cannot read the host's name")?;
    let name = name.to_string_lossy();
    name.parse()
        .with_context(|| format!("the host's name `{name}` cannot name a node; give --node-name"))
}

fn default_log_format() -> telemetry::LogFormat {
    match std::io::IsTerminal::is_terminal(&std::io::stderr()) {
        true => telemetry::LogFormat::Text,
        false => telemetry::LogFormat::Json,
    }
}

#[cfg(test)]
mod tests {
    use clap::{Args, Command};

    use super::*;

    fn parse(text: &str) -> Result<NodeOptions> {
        toml_file::parse(text)
    }

    #[test]
    fn every_flag_has_its_variable_and_its_key() {
        let keys = parse("no_such_key = 1").unwrap_err().to_string();
        for flag in NodeOptions::augment_args(Command::new("serve")).get_arguments() {
            let key = flag.get_long().unwrap().replace('-', "_");
            let variable = format!("THAWBOX_{}", key.to_uppercase());
            assert_eq!(flag.get_env().unwrap(), variable.as_str());
            assert_eq!(keys.contains(&format!("`{key}`")), key != "config", "{key}");
        }
    }

    #[test]
    fn a_flag_wins_over_the_file_and_the_file_over_a_default() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let text = "data_dir = '/srv/a b'\nnode_name = 'filed'\nallow_emulation = true\n";
        std::fs::write(&file, text).unwrap();
        let flags = NodeOptions {
            config: Some(file.path().into()),
            node_name: "flagged".parse().ok(),
            allow_emulation: Some(false),
            ..NodeOptions::default()
        };
        let settings = flags.resolve().unwrap();
        assert_eq!(settings.node_name, "flagged");
        assert!(!settings.allow_emulation);
        assert_eq!(settings.catalog.to_string(), "/srv/a b/catalog.db");
        assert_eq!(settings.bucket.url, "file:///srv/a%20b/store");
    }

    #[test]
    fn a_file_saved_on_windows_reads_the_same() {
        let options = parse("\u{feff}cache_size = '2MiB'\r\nmin_free_space = 4096\r\n").unwrap();
        assert_eq!(options.cache_size.unwrap().0, 2 * MIB);
        assert_eq!(options.min_free_space.unwrap().0, 4096);
    }

    #[test]
    fn a_mistake_in_the_file_is_named_with_its_line() {
        for (text, expected) in [
            ("\ndata-dir = '/srv'", "line 2, key `data-dir`: unknown"),
            ("cache_size = 'lots'", "line 1, key `cache_size`: expected"),
            ("allow_emulation = 'yes'", "line 1, key `allow_emulation`"),
            (
                "catalog = 'mysql://db'",
                "expected sqlite://FILE or postgres://",
            ),
            ("checkpoint_retention = '1h:1m'", "expected tiers"),
            ("lease = '0s'", "from 1s to 1h"),
            ("\n\nnode_name = 'a", "line 3: "),
        ] {
            let error = parse(text).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
