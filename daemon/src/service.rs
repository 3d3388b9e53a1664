//! The gRPC service.

use std::{pin::Pin, sync::Arc};

use gpuferry_proto::{self as proto, Availability, Route, RouteState, ferry_server::Ferry};
use tokio::sync::mpsc;
use tokio_stream::{Stream, StreamExt, wrappers::ReceiverStream};
use tonic::{Request, Response, Status, Streaming};

use crate::{
    accept::Admission,
    identity::Caller,
    limits::{Charge, Resource},
    server::Daemon,
    session::Session,
};

fn authorise<T>(request: &Request<T>) -> Admission {
    request
        .extensions()
        .get::<Admission>()
        .cloned()
        .unwrap_or_else(|| Err(Status::unauthenticated("the connection has no peer credentials")))
}

pub struct Service(pub Arc<Daemon>);

impl Service {
    fn charge_stream(&self, caller: &Caller) -> Result<Charge, Status> {
        self.0
            .ledger
            .charge(caller.peer.uid, Resource::Streams, 1)
            .map_err(|error| Status::resource_exhausted(error.message))
    }
}

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

#[tonic::async_trait]
impl Ferry for Service {
    type AttachStream = Replies<proto::AttachResponse>;
    type WatchStream = Replies<proto::WatchResponse>;

    async fn describe(&self, request: Request<proto::DescribeRequest>) -> Reply<proto::DescribeResponse> {
        authorise(&request)?;
        let daemon = self.0.clone();
        let described = tokio::task::spawn_blocking(move || describe(&daemon)).await;
        described.map(Response::new).map_err(|error| Status::internal(error.to_string()))
    }

    async fn attach(&self, request: Request<Streaming<proto::AttachRequest>>) -> Reply<Self::AttachStream> {
        let caller = authorise(&request)?;
        if self.0.draining.is_cancelled() {
            return Err(Status::unavailable("the daemon is stopping"));
        }
        let (sender, responses) = mpsc::channel(1);
        let charge = self.charge_stream(&caller)?;
        let session = Session::run(self.0.clone(), caller, request.into_inner(), sender);
        self.0.sessions.spawn(async move { (session.await, drop(charge)) });
        Ok(Response::new(Box::pin(ReceiverStream::new(responses))))
    }

    async fn watch(&self, request: Request<proto::WatchRequest>) -> Reply<Self::WatchStream> {
        let caller = authorise(&request)?;
        let sees_all =
            caller.peer.uid == 0 || self.0.operator_group.is_some_and(|group| caller.is_in_group(group));
        let charge = self.charge_stream(&caller)?;
        let events = self.0.events.watch((!sees_all).then_some(caller.peer.uid));
        Ok(Response::new(Box::pin(events.map(move |event| {
            let _held_by_the_stream = &charge;
            Ok(event)
        }))))
    }

    async fn stats(&self, request: Request<proto::StatsRequest>) -> Reply<proto::StatsResponse> {
        authorise(&request)?;
        Ok(Response::new(self.0.events.stats()))
    }
}

/// This initialises CUDA, which blocks, but creates no context.
fn describe(daemon: &Daemon) -> proto::DescribeResponse {
    let state = |route: Route, (availability, reason): (Availability, String)| RouteState {
        route: route.into(),
        availability: availability.into(),
        reason,
    };
    let unusable = |why: &dyn ToString| (Availability::Unusable, why.to_string());
    let found = gpuferry_gpu::Gpu::all();
    let (staged, gds) = match &found {
        Err(error) => (unusable(error), unusable(error)),
        Ok(gpus) => {
            let gds = match (daemon.gpus.gds_verdict(), gpuferry_gpu::cufile::installed_version()) {
                (Some(Err(error)), _) => unusable(&error),
                (_, Err(error)) => unusable(&error),
                (Some(Ok(())), Ok(version)) => {
                    (Availability::Usable, format!("cuFile {version}, on mounts that support it"))
                }
                (None, Ok(version)) => (
                    Availability::Untried,
                    format!(
                        "cuFile {version} is installed; the first large GPU transfer shows whether GDS is real"
                    ),
                ),
            };
            ((Availability::Usable, format!("CUDA has {} GPU(s)", gpus.len())), gds)
        }
    };
    let in_smi_order = gpuferry_gpu::nvml::uuids().unwrap_or_default();
    let gpu = |gpu: gpuferry_gpu::Gpu| proto::Gpu {
        uuid: gpu.uuid().to_string(),
        name: gpu.name().unwrap_or_default(),
        index: in_smi_order.iter().position(|uuid| *uuid == Some(gpu.uuid())).map(|index| index as u32),
    };
    let host = (Availability::Usable, format!("by the {} engine", daemon.description.engine()));
    proto::DescribeResponse {
        daemon: Some(daemon.description.clone()),
        gpus: found.into_iter().flatten().map(gpu).collect(),
        routes: vec![state(Route::Host, host), state(Route::Staged, staged), state(Route::Gds, gds)],
    }
}
