//! Serves `/metrics`.

use std::{convert::Infallible, net, sync::Arc, time::Duration};

use gpuferry_os::text::printable;
use hyper::{
    Request, Response, StatusCode, body::Incoming, header, server::conn::http1, service::service_fn,
};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, sync::Semaphore};

use crate::{
    base::{Events, StartError},
    drive::Drives,
    session::{Query, SessionRegistry},
};

const MAX_CONNECTIONS: usize = 16;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);

/// Where the numbers come from.
pub struct Sources {
    pub events: Arc<Events>,
    pub sessions: Arc<SessionRegistry>,
    pub drives: Arc<Drives>,
}

/// A port alone means the loopback address, and `:PORT` every address.
pub fn listen(address: &str) -> Result<net::TcpListener, StartError> {
    let full = match address.strip_prefix(':') {
        Some(port) => format!("0.0.0.0:{port}"),
        None if address.parse::<u16>().is_ok() => format!("127.0.0.1:{address}"),
        None => address.into(),
    };
    let bound = net::TcpListener::bind(&full).and_then(|it| it.set_nonblocking(true).map(|()| it));
    bound.map_err(|error| {
        let message =
            format!("cannot serve metrics at '{}': {error}; give a free HOST:PORT", printable(address));
        if error.kind() == std::io::ErrorKind::InvalidInput {
            StartError::Config(message)
        } else {
            StartError::Host(message)
        }
    })
}

pub async fn serve(listener: TcpListener, sources: Arc<Sources>) {
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(place) = room.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let sources = sources.clone();
        tokio::spawn(async move {
            let service = service_fn(|request| answer(request, &sources));
            let connection =
                http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
            drop((tokio::time::timeout(CONNECTION_TIMEOUT, connection).await, place));
        });
    }
}

async fn answer(request: Request<Incoming>, sources: &Sources) -> Result<Response<String>, Infallible> {
    let Sources { events, sessions, drives } = sources;
    let metrics = events.metrics.as_ref().filter(|_| request.uri().path() == "/metrics");
    let Some(metrics) = metrics else {
        let mut response = Response::new("The metrics are at /metrics.\n".into());
        *response.status_mut() = StatusCode::NOT_FOUND;
        return Ok(response);
    };
    let report = sessions.report(Query { uid: None, limit: 0, newly_idle: None }).await;
    let drives = Vec::from_iter(drives.all().iter().map(|drive| drive.stats()));
    let text =
        metrics.render(events.stats().clients, &report.backlog, &drives).expect("a string takes any text");
    let mut response = Response::new(as_classic_text(&text));
    response.headers_mut().insert(
        header::CONTENT_TYPE,
        header::HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"),
    );
    Ok(response)
}

/// The encoder writes OpenMetrics, and every scraper and `promtool` read the older format. They differ
/// here only in the end marker, and in that a counter's comments name it with its `_total`.
fn as_classic_text(open_metrics: &str) -> String {
    let counters: Vec<_> = open_metrics
        .lines()
        .filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter"))
        .collect();
    let convert = |line: &str| match line.strip_prefix("# ").and_then(|rest| rest.split(' ').nth(1)) {
        Some(name) if counters.contains(&name) => line.replacen(name, &format!("{name}_total"), 1) + "\n",
        _ => format!("{line}\n"),
    };
    open_metrics.lines().filter(|line| *line != "# EOF").map(convert).collect()
}
