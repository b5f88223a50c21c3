//! A real PostgreSQL for one test, which admits only TLS and a password.
//!
//! The system tests include this file too, so it uses nothing else of the
//! package. No server or folder outlives the process, however that ends.

use std::fs::{self, File};
use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::{PermissionsExt, chown};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, Uid};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

const USER: &str = "thawbox";
pub const PASSWORD: &str = "the-password-of-the-catalog";
/// [`PASSWORD`] hashed in one round. The usual 4,096 make each connection of a debug build slow.
const VERIFIER: &str = "SCRAM-SHA-256$1:dGhhd2JveC10ZXN0cy0wMA==$\
    LAImf5Nv9t4mhKWhzeiGHxpjR37Sm63jIiYVTCV9ZV4=:PrkP8U30Vp+btgvkS/YAxMBgFpe4gS57PadQyWlLLdw=";
/// PostgreSQL refuses to run as root.
const NOBODY: u32 = 65534;
const PATIENCE: Duration = Duration::from_secs(300);

/// Without `fsync` a commit still survives the server's crash, though not the host's.
const SETTINGS: &str = "
    ssl = on
    fsync = off
    max_connections = 500
    shared_buffers = 32MB
    unix_socket_directories = ''
";

/// Waits for the end of its input, then ends the server in the folder `$2` and removes that.
const JANITOR: &str = r#"read -r _; "$1" stop --mode=immediate --pgdata="$2/data"; rm -rf "$2""#;

/// The programs of the newest version that is installed.
static PROGRAMS: LazyLock<PathBuf> = LazyLock::new(|| {
    let versions = fs::read_dir("/usr/lib/postgresql").into_iter().flatten();
    let servers = versions.flatten().filter_map(|version| {
        let number: u32 = version.file_name().to_str()?.parse().ok()?;
        let programs = version.path().join("bin");
        let has_server = programs.join("postgres").exists();
        has_server.then_some((number, programs))
    });
    let missing = "PostgreSQL is not installed: run `sudo scripts/install-deps --test`";
    servers.max().expect(missing).1
});

/// What `initdb` makes, which is far quicker to copy than to make again.
static BLANK: LazyLock<Folder> = LazyLock::new(|| {
    let folder = Folder::new();
    folder.write("password", VERIFIER);
    run(unprivileged(PROGRAMS.join("initdb"), &folder.path)
        .args(["--pgdata=data", "--username", USER, "--pwfile=password"])
        .args(["--auth=scram-sha-256", "--locale=C.UTF-8"])
        .args(["--no-sync", "--wal-segsize=1"]));
    folder
});

#[derive(Clone, Copy, Debug)]
pub enum Shutdown {
    /// Ends each session with an error, and writes a checkpoint.
    Fast,
    /// As in a crash: the next start replays the log.
    Immediate,
}

pub struct Postgres {
    address: SocketAddr,
    server: Mutex<Option<Child>>,
    databases: AtomicU32,
    folder: Folder,
}

impl Postgres {
    pub fn start() -> Self {
        Self::start_on(Ipv4Addr::LOCALHOST.into())
    }

    pub fn start_on(host: IpAddr) -> Self {
        let folder = Folder::new();
        let blank = BLANK.path.join("data");
        run(unprivileged("cp", &folder.path)
            .arg("-a")
            .args([&blank, &folder.path]));
        let [authority, certificate, key] = certify(host);
        folder.write("authority.pem", &authority);
        folder.write("data/server.crt", &certificate);
        folder.write("data/server.key", &key);
        folder.write("data/pg_hba.conf", "hostssl all all all scram-sha-256");
        folder.write("data/postgresql.conf", SETTINGS);
        let postgres = Self {
            address: free_address(host),
            server: Mutex::default(),
            databases: AtomicU32::default(),
            folder,
        };
        postgres.start_again();
        postgres
    }

    /// The URL of a new, empty database.
    pub fn create_database(&self) -> String {
        let number = self.databases.fetch_add(1, Ordering::Relaxed);
        let name = format!("catalog_{number}");
        psql(&self.url("postgres"), &format!("CREATE DATABASE {name}")).unwrap();
        self.url(&name)
    }

    /// Returns once the server has exited. Does nothing if it is stopped.
    pub fn stop(&self, how: Shutdown) {
        let signal = match how {
            Shutdown::Fast => Signal::SIGINT,
            Shutdown::Immediate => Signal::SIGQUIT,
        };
        if let Some(mut server) = self.server.lock().unwrap().take() {
            let _ = kill(Pid::from_raw(server.id().cast_signed()), signal);
            let _ = server.wait();
        }
    }

    /// Starts a stopped server, at the same address, and returns once it takes connections.
    pub fn start_again(&self) {
        let mut slot = self.server.lock().unwrap();
        assert!(slot.is_none(), "PostgreSQL is running");
        let log = self.folder.path.join("log");
        let appending = File::options().create(true).append(true).open(&log);
        let mut server = unprivileged(PROGRAMS.join("postgres"), &self.folder.path)
            .args(["-D", "data", "-h", &self.address.ip().to_string()])
            .args(["-p", &self.address.port().to_string()])
            .stderr(appending.unwrap())
            .spawn()
            .unwrap();
        let status = self.folder.path.join("data/postmaster.pid");
        let is_ready = || fs::read_to_string(&status).is_ok_and(|it| it.contains("\nready"));
        let deadline = Instant::now() + PATIENCE;
        while !is_ready() && server.try_wait().unwrap().is_none() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(20));
        }
        *slot = Some(server);
        drop(slot);
        let said = || fs::read_to_string(&log).unwrap();
        assert!(is_ready(), "PostgreSQL did not start: {}", said());
    }

    /// Restarts it as a server that has no TLS, and admits whoever does without.
    pub fn turn_tls_off(&self) {
        self.stop(Shutdown::Fast);
        let folder = &self.folder;
        folder.write("data/pg_hba.conf", "host all all all scram-sha-256");
        folder.write("data/postgresql.auto.conf", "ssl = off");
        self.start_again();
    }

    fn url(&self, database: &str) -> String {
        let authority = self.folder.path.join("authority.pem");
        format!(
            "postgres://{USER}:{PASSWORD}@{}/{database}?sslmode=verify-full&sslrootcert={}",
            self.address,
            authority.display()
        )
    }
}

impl Drop for Postgres {
    fn drop(&mut self) {
        self.stop(Shutdown::Immediate);
    }
}

/// Runs `sql` as one transaction. Gives its rows, one on a line, or else the complaint.
pub fn psql(url: &str, sql: &str) -> Result<String, String> {
    let output = Command::new(PROGRAMS.join("psql"))
        .env_clear()
        .args(["--no-psqlrc", "--quiet", "--no-align", "--tuples-only"])
        .args(["--no-password", "--dbname", url, "--command", sql])
        .output()
        .unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim_end().to_owned();
    if output.status.success() {
        Ok(text(&output.stdout))
    } else {
        Err(text(&output.stderr))
    }
}

/// A new authority's certificate, the one that it issues to `host`, and that one's key, as PEM.
pub fn certify(host: IpAddr) -> [String; 3] {
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let name = &mut authority.distinguished_name;
    name.push(DnType::CommonName, "a throwaway authority");
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let key = KeyPair::generate().unwrap();
    let mut subject = CertificateParams::new([host.to_string()]).unwrap();
    let name = &mut subject.distinguished_name;
    name.push(DnType::CommonName, host.to_string());
    let certificate = subject.signed_by(&key, &authority).unwrap();
    [authority.pem(), certificate.pem(), key.serialize_pem()]
}

/// A temporary folder of the server's user. A process of its own removes it,
/// because a static is never dropped and a killed test drops nothing.
struct Folder {
    path: PathBuf,
    janitor: Child,
}

impl Folder {
    fn new() -> Self {
        let folder = tempfile::TempDir::with_prefix("thawbox-postgres-");
        let path = folder.unwrap().keep();
        chown(&path, other_user(), other_user()).unwrap();
        let janitor = unprivileged("sh", Path::new("/"))
            .args(["-c", JANITOR, "sh"])
            .args([&PROGRAMS.join("pg_ctl"), &path])
            .stdin(Stdio::piped())
            .stderr(Stdio::null())
            // Out of reach of the terminal's Ctrl-C.
            .process_group(0)
            .spawn()
            .unwrap();
        Self { path, janitor }
    }

    fn write(&self, name: &str, text: &str) {
        let file = self.path.join(name);
        fs::write(&file, format!("{text}\n")).unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
        chown(&file, other_user(), other_user()).unwrap();
    }
}

impl Drop for Folder {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.janitor.wait();
    }
}

fn other_user() -> Option<u32> {
    Uid::effective().is_root().then_some(NOBODY)
}

fn unprivileged(program: impl AsRef<Path>, dir: &Path) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_clear().env("PATH", "/usr/bin:/bin");
    command.current_dir(dir);
    command.stdin(Stdio::null()).stdout(Stdio::null());
    if let Some(user) = other_user() {
        command.uid(user).gid(user);
    }
    command
}

fn run(command: &mut Command) {
    let output = command.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed: {said}");
}

/// Below the range that the kernel hands out, so nothing takes it while the server is stopped.
fn free_address(host: IpAddr) -> SocketAddr {
    const PORTS: u32 = 10_000;
    static TRIED: AtomicU32 = AtomicU32::new(0);
    // Two runs on one host begin far apart.
    let first = std::process::id() % 100 * 100;
    let found = (0..PORTS).find_map(|_| {
        let port = 10_000 + (first + TRIED.fetch_add(1, Ordering::Relaxed)) % PORTS;
        let listener = TcpListener::bind((host, u16::try_from(port).ok()?));
        listener.ok()?.local_addr().ok()
    });
    found.expect("no port is free")
}

#[test]
fn the_test_server_demands_tls_and_its_password_and_keeps_a_commit_through_a_crash() {
    let postgres = Postgres::start();
    let url = postgres.create_database();
    let plain = url.replace("verify-full", "disable");
    let refusal = |url: &str| psql(url, "SELECT 1").unwrap_err();
    assert!(refusal(&plain).contains("no encryption"));
    assert!(refusal(&url.replace(PASSWORD, "another")).contains("password"));

    psql(&url, "CREATE TABLE kept AS SELECT 7").unwrap();
    postgres.stop(Shutdown::Immediate);
    assert!(refusal(&url).contains("refused"));
    postgres.start_again();
    assert_eq!(psql(&url, "TABLE kept").unwrap(), "7");

    postgres.turn_tls_off();
    assert_eq!(psql(&plain, "TABLE kept").unwrap(), "7");
    let folder = postgres.folder.path.clone();
    drop(postgres);
    assert!(refusal(&plain).contains("refused") && !folder.exists());
}
