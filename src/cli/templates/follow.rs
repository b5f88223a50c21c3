//! Watches a build, which runs on a node whether or not anyone does.
//!
//! Its log is read by line number, so a node that is briefly away costs no line and repeats none.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures::FutureExt;
use reqwest::{RequestBuilder, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::json;

use super::BUILDS;
use crate::cli::client::replies::{Build, BuildLog, LogLine, Reply};
use crate::cli::client::{Client, Refusal};
use crate::cli::network::segment;
use crate::cli::network_log;
use crate::cli::output::{self, Output};
use crate::cli::signals::{Interrupted, Signals};
use crate::units::format_size;

/// Shorter than the minute for which proxies tend to bear with a silent reply.
const WAIT: &str = "30s";
/// A frozen node closes no connection.
const REPLY_WITHIN: Duration = Duration::from_secs(45);
/// How long a node may be away: enough for it to restart.
const PATIENCE: Duration = Duration::from_secs(120);
const PAUSE: Duration = Duration::from_secs(1);

fn route(build: &str) -> String {
    format!("{BUILDS}/{}", segment(build))
}

/// Sends a request that starts a build, and sees that to its end. A signal cancels it.
pub async fn start(
    client: &Client,
    request: RequestBuilder,
    detach: bool,
    output: Output,
) -> Result<()> {
    let mut signals = Signals::catch()?;
    let order = client.call::<Build>(request);
    tokio::pin!(order);
    // Only the reply names the build to cancel, so it takes a second signal to do without.
    let (build, interruption) = match signals.race((&mut order).map(Ok)).await {
        Ok(build) => (build?, Ok(())),
        Err(interrupted) => (signals.race(order).await?, Err(interrupted)),
    };
    let id = &build.id;
    if detach && interruption.is_ok() {
        return output.either(&build.json, id);
    }

    let watching = async {
        interruption?;
        if !output.json {
            output::note(format_args!("building {} as {id}", build.template));
        }
        let print = |line| {
            output::note(line);
            Ok(())
        };
        relay(client, id, output, print).await
    };
    match signals.race(watching).await {
        Ok(ended) => signals.race(report(client, &ended, output)).await,
        Err(interrupted) if interrupted.is::<Interrupted>() => {
            match signals.race(cancel(client, id)).await {
                Ok(_) => output::note(format_args!("canceled {id}")),
                Err(error) => output::note(format_args!(
                    "warning: cannot cancel the build: {error:#}\n  \
                     if it goes on, stop it with `thawbox template cancel {id}`"
                )),
            }
            Err(interrupted)
        }
        Err(error) => {
            output::note(format_args!(
                "warning: the build may go on; see `thawbox template log --follow {id}`"
            ));
            Err(error)
        }
    }
}

async fn report(client: &Client, build: &Reply<Build>, output: Output) -> Result<()> {
    output.json_only(&build.json)?;
    judge(client, build).await?;
    if let (false, Some(digest)) = (output.json, &build.digest) {
        output::line(format_args!("{}@{digest}", build.template))?;
        let added = format_size(build.added_bytes.unwrap_or_default());
        output::note(format_args!(
            "tagged it {}, and added {added} to the store",
            build.tags.join(", ")
        ));
    }
    Ok(())
}

/// Fails unless the build succeeded.
async fn judge(client: &Client, build: &Build) -> Result<()> {
    if let ("failed", Some(sandbox)) = (build.state.as_str(), build.sandbox_id) {
        network_log::explain_refusals_since(client, sandbox, None).await;
    }
    match (build.state.as_str(), &build.error) {
        ("succeeded", _) => Ok(()),
        (_, Some(error)) => Err(anyhow!("{}", error.message)),
        (state, None) => Err(anyhow!("{} ended as {state}", build.id)),
    }
}

pub async fn cancel(client: &Client, build: &str) -> Result<Reply<Build>> {
    let request = client.post(&format!("{}:cancel", route(build)), &json!({}));
    client.call(request.timeout(REPLY_WITHIN)).await
}

/// `thawbox template log`, which a signal ends without harm to the build.
pub async fn log(client: &Client, build: &str, follow: bool, output: Output) -> Result<()> {
    if follow {
        // Only a node that has answered once is waited for.
        client.send(client.get(&route(build))).await?;
        let ended = relay(client, build, output, output::line).await?;
        return judge(client, &ended).await;
    }
    let mut after = 0;
    loop {
        let page = client
            .call::<BuildLog>(log_after(client, build, after))
            .await?;
        let Some(last) = page.data.last() else {
            return Ok(());
        };
        after = last.number;
        for line in &page.data {
            show(line, output, output::line)?;
        }
    }
}

fn log_after(client: &Client, build: &str, line: u64) -> RequestBuilder {
    let request = client.get(&format!("{}/log", route(build)));
    request.query(&[("after", line)])
}

/// Prints the log as it grows, and returns the build once it has ended.
async fn relay(
    client: &Client,
    build: &str,
    output: Output,
    print: impl Fn(String) -> Result<()>,
) -> Result<Reply<Build>> {
    let mut after = 0;
    loop {
        let request = || log_after(client, build, after).query(&[("wait", WAIT)]);
        let BuildLog { mut data, ended } = persist(client, request).await?.fields;
        after = data.last().map_or(after, |line| line.number);
        // The command's own last words say that.
        data.pop_if(|line| !output.json && line.stream == "failure");
        data.iter()
            .try_for_each(|line| show(line, output, &print))?;
        if ended {
            return persist(client, || client.get(&route(build))).await;
        }
    }
}

fn show(line: &Reply<LogLine>, output: Output, print: impl Fn(String) -> Result<()>) -> Result<()> {
    match (output.json, line.stream.as_str()) {
        (true, _) => output::line(&line.json),
        (false, "build" | "failure") => print(legible(&line.text)),
        // So that no program's line passes for the start of a step.
        (false, _) => print(format!("  {}", legible(&line.text))),
    }
}

/// Repeats a request that changes nothing, for as long as the node may only be restarting.
async fn persist<T: DeserializeOwned>(
    client: &Client,
    request: impl Fn() -> RequestBuilder,
) -> Result<Reply<T>> {
    let mut away_since = None;
    loop {
        let error = match client.call(request().timeout(REPLY_WITHIN)).await {
            Ok(reply) => return Ok(reply),
            Err(error) => error,
        };
        let may_pass = error.downcast_ref::<Refusal>().is_none_or(|refusal| {
            refusal.status.is_server_error() || refusal.status == StatusCode::TOO_MANY_REQUESTS
        });
        if !may_pass || away_since.is_some_and(|since: Instant| since.elapsed() > PATIENCE) {
            return Err(error);
        }
        away_since.get_or_insert_with(|| {
            let why = error.to_string();
            let why = why.lines().next().unwrap_or_default();
            output::note(format_args!("warning: {why}; trying again"));
            Instant::now()
        });
        tokio::time::sleep(PAUSE).await;
    }
}

/// What a terminal would show of a line in the end, without letting a guest steer one.
fn legible(line: &str) -> String {
    let last_drawn = line.rsplit('\r').find(|part| !part.is_empty());
    let mut pieces = last_drawn.unwrap_or_default().split("\u{1b}[");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let ends_sequence = |letter| ('@'..='~').contains(&letter);
        text += piece.split_once(ends_sequence).unwrap_or_default().1;
    }
    output::printable(&text.replace('\t', "    ")).into()
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use axum::extract::{RawQuery, State};
    use axum::response::IntoResponse;
    use parking_lot::Mutex;

    use super::*;

    #[test]
    fn a_line_loses_its_colours_and_earlier_drawings_and_cannot_steer_a_terminal() {
        assert_eq!(legible("1%\r50%\rdone\r"), "done");
        assert_eq!(legible("\u{1b}[1;31merror\u{1b}[0m:\tx"), "error:    x");
        assert_eq!(legible("\u{1b}]0;title\u{7}"), "\\u{1b}]0;title\\u{7}");
    }

    /// Follows the log of a node that gives these answers in turn. Returns the lines, and each request's `after`.
    async fn follow_through(statuses: &[u16]) -> (Result<Vec<String>>, String) {
        type Script = std::sync::Arc<Mutex<(Vec<u16>, String)>>;
        async fn answer(State(script): State<Script>, query: RawQuery) -> impl IntoResponse {
            let (statuses, asked) = &mut *script.lock();
            let query: Vec<(String, String)> =
                serde_urlencoded::from_str(&query.0.unwrap()).unwrap();
            let (_, after) = query.iter().find(|(name, _)| name == "after").unwrap();
            *asked += after;
            let number = after.parse::<u64>().unwrap() + 1;
            let line = json!({"number": number, "stream": "stdout", "text": number.to_string()});
            let status = StatusCode::from_u16(statuses.remove(0)).unwrap();
            let page = json!({"data": [line], "ended": statuses.is_empty()});
            (status, axum::Json(page))
        }
        let script = Script::new(Mutex::new((statuses.into(), String::new())));
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let build = json!({
            "id": "b", "template": "t", "tags": [], "from": "base", "state": "succeeded",
            "created_at": "2026-01-01T00:00:00Z",
        });
        let node = axum::Router::new()
            .route(
                "/v1/template-builds/b",
                axum::routing::get(axum::Json(build)),
            )
            .fallback(answer)
            .with_state(script.clone());
        tokio::spawn(axum::serve(listener, node).into_future());

        let lines = RefCell::new(Vec::new());
        let print = |line| {
            lines.borrow_mut().push(line);
            Ok(())
        };
        let client = Client::new(&url, "key", None).unwrap();
        let followed = relay(&client, "b", Output { json: false }, print).await;
        (followed.map(|_| lines.take()), script.lock().1.clone())
    }

    #[tokio::test]
    async fn a_log_goes_on_where_it_was_after_an_outage_but_not_after_a_refusal() {
        let (lines, asked) = follow_through(&[200, 503, 200]).await;
        assert_eq!(lines.unwrap(), ["  1", "  2"]);
        assert_eq!(asked, "011");

        let (lines, asked) = follow_through(&[200, 401, 200]).await;
        assert!(lines.is_err());
        assert_eq!(asked, "01");
    }
}
