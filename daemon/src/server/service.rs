//! The gRPC service.

use std::{os::unix::ffi::OsStringExt, pin::Pin, sync::Arc};

use gpuferry_proto::{self as proto, ferry_server::Ferry};
use tokio::sync::mpsc;
use tokio_stream::{Stream, StreamExt, wrappers::ReceiverStream};
use tokio_util::task::TaskTracker;
use tonic::{Request, Response, Status, Streaming};

use super::accept::{Admission, charge};
use super::jobs::{self, Asker};
use super::{describe, late};
use crate::base::DriveProfile;
use crate::resource::{Caller, Resource};
use crate::session::{self, Query, SessionContext};

fn authorise<T>(request: &Request<T>) -> Admission {
    let anonymous = || Err(Status::unauthenticated("the connection has no peer credentials"));
    request.extensions().get::<Admission>().cloned().unwrap_or_else(anonymous)
}

pub struct Service {
    pub context: Arc<SessionContext>,
    pub operator_group: Option<u32>,
    /// The sessions' tasks, and those of shared reads and fills.
    pub tasks: TaskTracker,
}

impl Service {
    fn is_operator(&self, caller: &Caller) -> bool {
        caller.peer.uid == 0 || self.operator_group.is_some_and(|group| caller.is_in_group(group))
    }

    /// Refuses a caller that is neither an operator nor the daemon's own user. `why` begins the message.
    fn require_operator<T>(&self, request: &Request<T>, why: &str) -> Result<(), Status> {
        let caller = authorise(request)?;
        let is_allowed = self.is_operator(&caller) || caller.peer.uid == rustix::process::getuid().as_raw();
        let refuse = || {
            Status::permission_denied(format!("{why} as root, as the daemon's user or in its operator_group"))
        };
        is_allowed.then_some(()).ok_or_else(refuse)
    }

    /// The one user whose work a caller may see, or `None` for all.
    fn visible_to(&self, caller: &Caller) -> Option<u32> {
        (!self.is_operator(caller)).then_some(caller.peer.uid)
    }

    fn asker<T>(&self, request: &Request<T>) -> Result<Asker, Status> {
        authorise(request).map(|caller| Asker { is_operator: self.is_operator(&caller), caller })
    }

    async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&SessionContext) -> T + Send + 'static,
    ) -> Reply<T> {
        let context = self.context.clone();
        let result = tokio::task::spawn_blocking(move || work(&context)).await;
        result.map(Response::new).map_err(|error| Status::internal(error.to_string()))
    }
}

type Reply<T> = Result<Response<T>, Status>;
type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;

#[tonic::async_trait]
impl Ferry for Service {
    type AttachStream = Replies<proto::AttachResponse>;
    type WatchStream = Replies<proto::WatchResponse>;
    type ListCacheStream = Replies<proto::ListCacheResponse>;

    async fn describe(&self, request: Request<proto::DescribeRequest>) -> Reply<proto::DescribeResponse> {
        authorise(&request)?;
        self.blocking(describe::daemon).await
    }

    async fn describe_copy(
        &self,
        request: Request<proto::DescribeCopyRequest>,
    ) -> Reply<proto::DescribeCopyResponse> {
        authorise(&request)?;
        self.blocking(move |context| describe::copy(context, request.get_ref())).await
    }

    async fn attach(&self, request: Request<Streaming<proto::AttachRequest>>) -> Reply<Self::AttachStream> {
        let caller = authorise(&request)?;
        if self.context.draining.is_cancelled() {
            return Err(Status::unavailable("the daemon is stopping"));
        }
        let (sender, responses) = mpsc::channel(1);
        let charge = charge(&self.context.ledger, &caller, Resource::Streams)?;
        let drives = self.context.dispatcher.drives.clone();
        tokio::task::spawn_blocking(move || drives.reload_profiles());
        let (context, requests) = (self.context.clone(), late::Requests::new(request.into_inner()));
        self.tasks.spawn(async move {
            let refusals = late::refuse(&context, &requests, sender.downgrade());
            tokio::select! {
                biased;
                () = session::run(context.clone(), caller, &requests, sender) => drop(charge),
                never = refusals => match never {},
            }
        });
        Ok(Response::new(Box::pin(ReceiverStream::new(responses))))
    }

    async fn watch(&self, request: Request<proto::WatchRequest>) -> Reply<Self::WatchStream> {
        let caller = authorise(&request)?;
        let charge = charge(&self.context.ledger, &caller, Resource::Streams)?;
        let events = self.context.events.watch(self.visible_to(&caller), request.into_inner());
        Ok(Response::new(Box::pin(events.map(move |event| {
            let _held_by_the_stream = &charge;
            Ok(event)
        }))))
    }

    async fn in_flight(&self, request: Request<proto::InFlightRequest>) -> Reply<proto::InFlightResponse> {
        // With the longest paths, this many fit gRPC's usual limit on a message.
        const MAX_LISTED: u32 = 512;
        let uid = self.visible_to(&*authorise(&request)?);
        let asked = request.into_inner().most;
        let limit = if (1..MAX_LISTED).contains(&asked) { asked } else { MAX_LISTED } as usize;
        let report = self.context.sessions.report(Query { uid, limit, newly_idle: None }).await;
        let count = report.backlog.counts.values().sum();
        Ok(Response::new(proto::InFlightResponse { count, oldest: report.oldest }))
    }

    async fn stats(&self, request: Request<proto::StatsRequest>) -> Reply<proto::StatsResponse> {
        authorise(&request)?;
        Ok(Response::new(self.context.stats()))
    }

    async fn list_jobs(&self, request: Request<proto::ListJobsRequest>) -> Reply<proto::ListJobsResponse> {
        let jobs = jobs::list(&self.context, &self.asker(&request)?, request.get_ref().measure_ms).await;
        Ok(Response::new(proto::ListJobsResponse { jobs }))
    }

    async fn steer_job(&self, request: Request<proto::SteerJobRequest>) -> Reply<proto::SteerJobResponse> {
        let result = jobs::steer(&self.context, &self.asker(&request)?, request.into_inner()).await;
        Ok(Response::new(proto::SteerJobResponse { controls: result.clone().ok(), error: result.err() }))
    }

    async fn list_cache(&self, request: Request<proto::ListCacheRequest>) -> Reply<Self::ListCacheStream> {
        self.require_operator(&request, "the cache holds every user's files; list it")?;
        let files = self.context.dispatcher.shared.list(request.get_ref().verify).await;
        let replies = ReceiverStream::new(files)
            .map(|it| it.map_err(|error| Status::failed_precondition(error.message)));
        Ok(Response::new(Box::pin(replies)))
    }

    async fn drop_cache(&self, request: Request<proto::DropCacheRequest>) -> Reply<proto::DropCacheResponse> {
        self.require_operator(&request, "the cache holds every user's files; drop them")?;
        let dropped = self.context.dispatcher.shared.drop_files(request.into_inner().paths).await;
        dropped.map(Response::new).map_err(|error| Status::failed_precondition(error.message))
    }

    async fn save_profile(
        &self,
        request: Request<proto::SaveProfileRequest>,
    ) -> Reply<proto::SaveProfileResponse> {
        self.require_operator(&request, "a profile affects every user; apply it")?;
        let proto::SaveProfileRequest { filesystem, profile, copy_costs } = request.into_inner();
        let update = DriveProfile { tuned: profile.unwrap_or_default(), copy_costs };
        self.blocking(move |context| match context.dispatcher.drives.save_profile(filesystem, update) {
            Ok((drive, path)) => {
                proto::SaveProfileResponse { error: None, drive, path: path.into_os_string().into_vec() }
            }
            Err(error) => proto::SaveProfileResponse { error: Some(error), ..Default::default() },
        })
        .await
    }
}
