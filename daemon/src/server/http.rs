//! Serves `/metrics`.

use std::{io, net, sync::Arc, time::Duration};

use gpuferry_os::text::printable;
use hyper::{
    Request, Response, StatusCode, body::Incoming, header, server::conn::http1, service::service_fn,
};
use hyper_util::rt::TokioIo;
use prometheus_client::encoding::prometheus_text::CONTENT_TYPE;
use tokio::{net::TcpStream, sync::Semaphore};

use super::listeners::Listener;
use crate::base::StartError;
use crate::session::{Query, SessionContext};

const MAX_CONNECTIONS: usize = 16;
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(5);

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
        let is_malformed = error.kind() == io::ErrorKind::InvalidInput;
        if is_malformed { StartError::Config(message) } else { StartError::Host(message) }
    })
}

pub async fn serve(mut listener: Listener, context: Arc<SessionContext>) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let Ok(stream) = listener.accept().await.and_then(|it| TcpStream::from_std(it.into())) else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let context = context.clone();
        tokio::spawn(async move {
            let service = service_fn(|request| answer(request, &context));
            let connection =
                http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
            drop((tokio::time::timeout(CONNECTION_TIMEOUT, connection).await, permit));
        });
    }
}

async fn answer(
    request: Request<Incoming>,
    context: &SessionContext,
) -> hyper::http::Result<Response<String>> {
    let Some(metrics) = context.events.metrics.as_ref().filter(|_| request.uri().path() == "/metrics") else {
        return Response::builder()
            .status(StatusCode::NOT_FOUND)
            .body("The metrics are at /metrics.\n".into());
    };
    let backlog = context.sessions.report(Query::default()).await.backlog;
    let text = metrics.render(&context.stats(), &backlog);
    Response::builder().header(header::CONTENT_TYPE, CONTENT_TYPE).body(text)
}
