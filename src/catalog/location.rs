//! Where a catalog is, from its URL.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use sqlx::ConnectOptions;
use sqlx::postgres::{PgConnectOptions, PgSslMode};
use url::Url;

/// What a PostgreSQL URL may set. The driver would pass over a misspelt `sslmode`.
const PARAMETERS: [&str; 10] = [
    "application_name",
    "dbname",
    "host",
    "options",
    "password",
    "port",
    "sslcert",
    "sslkey",
    "sslmode",
    "sslrootcert",
];

/// Never prints a password.
#[derive(Clone)]
pub enum Location {
    Sqlite(PathBuf),
    Postgres(Box<PgConnectOptions>),
}

impl FromStr for Location {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.split_once("://") {
            Some(("sqlite", file)) if !file.is_empty() => Ok(Self::Sqlite(file.into())),
            Some(("postgres" | "postgresql", _)) => postgres(text),
            _ => Err("expected sqlite://FILE or postgres://USER:PASSWORD@HOST/DATABASE".into()),
        }
    }
}

fn postgres(text: &str) -> Result<Location, String> {
    const ADVICE: &str = "percent-encode any `/`, `?`, `#` or `@` in the password";
    let url = Url::parse(text).map_err(|error| format!("{error}; {ADVICE}"))?;
    // Part of the password would otherwise pass for the port or the database, and be shown.
    if url.username().is_empty() && text.contains('@') {
        return Err(format!("expected USER:PASSWORD before the `@`; {ADVICE}"));
    }
    let mut names = url.query_pairs().map(|(name, _)| name);
    if names.any(|name| name != "user" && !PARAMETERS.contains(&&*name)) {
        let known = PARAMETERS.join(", ");
        return Err(format!("the URL may set only {known} and user"));
    }
    let mut options = PgConnectOptions::from_url(&url).map_err(|error| error.to_string())?;
    if options.get_application_name().is_none() {
        options = options.application_name("thawbox");
    }
    let chosen = url.query_pairs().any(|(name, _)| name == "sslmode");
    if !chosen && !is_on_this_host(&options) {
        options = options.ssl_mode(PgSslMode::VerifyFull);
    }
    Ok(Location::Postgres(Box::new(
        options.disable_statement_logging(),
    )))
}

fn is_on_this_host(options: &PgConnectOptions) -> bool {
    let host = options.get_host().trim_matches(['[', ']']);
    options.get_socket().is_some()
        || host.starts_with('/')
        || host == "localhost"
        || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback())
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Sqlite(file) => file.display().fmt(f),
            Self::Postgres(options) => write!(
                f,
                "postgres://{}@{}:{}/{}",
                options.get_username(),
                options.get_host(),
                options.get_port(),
                options.get_database().unwrap_or_default()
            ),
        }
    }
}

impl fmt::Debug for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_on_another_host_is_verified_unless_the_url_says_otherwise() {
        for (url, verified) in [
            ("postgres://u@db.test/fleet", true),
            ("postgresql://u@192.0.2.1/fleet", true),
            ("postgres://u@localhost/fleet?host=db.test", true),
            ("postgres://u@db.test/fleet?sslmode=require", false),
            ("postgres://u@127.0.0.1/fleet", false),
            ("postgres://u@[::1]/fleet", false),
            ("postgres:///fleet?host=/run/postgresql", false),
        ] {
            let Ok(Location::Postgres(options)) = url.parse() else {
                panic!("{url} is refused");
            };
            let mode = options.get_ssl_mode();
            assert_eq!(matches!(mode, PgSslMode::VerifyFull), verified, "{url}");
        }
    }

    #[test]
    fn neither_a_location_nor_its_refusal_shows_the_password() {
        let shown = |url: &str| format!("{:?}", url.parse::<Location>());
        assert_eq!(
            shown("postgres://u:hunter2@db.test/fleet"),
            "Ok(postgres://u@db.test:5432/fleet)"
        );
        for url in [
            "postgres://u:hunter2@db.test/fleet?ssl_mode=disable",
            "postgres://u:hunter2@db.test/fleet?sslmode=maybe",
            "postgres://u:hunter2/x@db.test/fleet",
            "postgres://u:4/hunter2@db.test/fleet",
            "mysql://u:hunter2@db.test/fleet",
        ] {
            let shown = shown(url);
            assert!(
                shown.starts_with("Err") && !shown.contains("hunter2"),
                "{shown}"
            );
        }
    }
}
