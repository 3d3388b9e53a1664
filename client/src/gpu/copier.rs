//! Decides who copies each GPU buffer of a transfer, and has the daemon import those that fall to it.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use gpuferry_gpu::{Sharing, Uuid};
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::choice::Work;
use crate::{
    Buffer, Copier, Direction, Error, Result, Route, Transfer,
    buffer::GpuPlace,
    connection::Connection,
    link::Core,
    proto::{self, Availability},
    registration::{Reach, Reaches, is_registered, reach_ranges},
};

/// How long the daemon's answer about a GPU and a filesystem is used.
const OFFER_LIFETIME: Duration = Duration::from_secs(5);

/// How long a refusal counts whose cause can pass, such as a GPU that is full or not yet ready.
const PASSING_REFUSAL: Duration = Duration::from_secs(10);

/// PyTorch maps its expandable segments in chunks of this size.
const USUAL_CHUNK: u64 = 20 << 20;

type Offers = HashMap<(Uuid, u64, Direction), (Instant, Arc<proto::DescribeCopyResponse>)>;

/// When it ends, if it does, and its cause.
type Refusal = (Option<Instant>, Arc<str>);

/// What one connection has learnt about its daemon's copies.
#[derive(Default)]
pub(crate) struct Knowledge {
    /// Locked while the daemon is asked, so that a batch of transfers asks once.
    offers: tokio::sync::Mutex<Offers>,
    refusals: Mutex<HashMap<(Uuid, Sharing), Refusal>>,
    /// By GPU, the seconds that a context in the daemon would have saved.
    forgone: Mutex<HashMap<Uuid, f64>>,
}

impl Knowledge {
    pub fn note_refusal(&self, gpu: Uuid, sharing: Sharing, errno: i32, why: Arc<str>) {
        let until = matches!(errno, libc::ENODEV | libc::ENOMEM).then(|| Instant::now() + PASSING_REFUSAL);
        self.refusals.lock().insert((gpu, sharing), (until, why));
    }

    pub fn note_import(&self, gpu: Uuid, sharing: Sharing) {
        self.refusals.lock().remove(&(gpu, sharing));
    }

    fn refusal(&self, gpu: Uuid, sharing: Sharing) -> Option<Arc<str>> {
        let (until, why) = self.refusals.lock().get(&(gpu, sharing))?.clone();
        until.is_none_or(|until| Instant::now() < until).then_some(why)
    }

    /// The daemon has found that GPUDirect Storage does not work where it had not ruled that out.
    pub async fn forget_offers_of_gds(&self) {
        self.offers.lock().await.retain(|_, (_, offer)| offer.gds() == Availability::Unusable);
    }
}

/// A daemon that is too old to answer counts as one that has measured and tried nothing.
async fn offer(
    connection: &Connection,
    key @ (gpu, filesystem, direction): (Uuid, u64, Direction),
) -> Arc<proto::DescribeCopyResponse> {
    let mut offers = connection.copies.offers.lock().await;
    if let Some((_, offer)) = offers.get(&key).filter(|(time, _)| time.elapsed() < OFFER_LIFETIME) {
        return offer.clone();
    }
    let request =
        proto::DescribeCopyRequest { gpu: gpu.to_string(), filesystem, direction: direction.into() };
    let answer = async { connection.calls().ok()?.describe_copy(request).await.ok() }.await;
    let offer = Arc::new(answer.map(tonic::Response::into_inner).unwrap_or_default());
    offers.insert(key, (Instant::now(), offer.clone()));
    offer
}

/// Whether a large read might go by `gds`, as far as is known.
pub(crate) async fn gds_is_possible(core: &Core, gpu: Uuid, filesystem: u64) -> bool {
    let knowledge = &core.connection.copies;
    let is_refused =
        [Sharing::Handle, Sharing::Descriptors].iter().any(|&it| knowledge.refusal(gpu, it).is_some());
    if is_refused || core.copy == Copier::Client {
        return false;
    }
    let offer = offer(&core.connection, (gpu, filesystem, Direction::Read)).await;
    offer.refusal.is_empty() && offer.gds() != Availability::Unusable
}

/// Why an import cannot work, if that is known without trying. A route that is asked for by name may
/// share an allocation of any size, since only the daemon can run it.
fn obstacle(place: &GpuPlace, route: Route) -> Option<Arc<str>> {
    if place.allocation.sharing.is_none() {
        return Some(gpuferry_gpu::Error::NotExportable.to_string().into());
    }
    let would_expose =
        place.allocation.may_expose_neighbours() && !matches!(route, Route::Staged | Route::Gds);
    would_expose.then(|| {
        "its allocation is no multiple of 2 MiB, so CUDA IPC could expose the memory beside it".into()
    })
}

fn work_of(connection: &Arc<Connection>, transfer: &Transfer, buffers: &[(&Buffer, &GpuPlace)]) -> Work {
    let settings = &transfer.settings;
    let mut work = Work {
        is_long_lived: true,
        is_write: settings.writes(),
        is_cached: settings.cached,
        ..Work::default()
    };
    let (device, mut end) = (buffers[0].0.device(), None);
    for (offset, slice) in transfer.segments.iter().filter(|(_, slice)| slice.buffer.device() == device) {
        work.bytes += slice.len as u64;
        work.ranges += u64::from(end.replace(offset + slice.len as u64) != Some(*offset));
    }
    for (buffer, place) in buffers {
        work.is_long_lived &= place.is_long_lived();
        work.imports += match place.allocation.sharing {
            _ if is_registered(connection, buffer) => 0,
            Some(Sharing::Descriptors) => (buffer.len() as u64).div_ceil(USUAL_CHUNK),
            _ => 1,
        };
    }
    work
}

/// Adds the transfer's GPU buffers to `reaches`: as registered if the daemon copies them, and as
/// unreachable if the client does. Returns why the daemon copies, where `auto` has chosen that.
pub(crate) async fn assign(
    core: &Core,
    transfer: &Transfer,
    (buffers, filesystem): (&[Buffer], u64),
    reaches: &mut Reaches,
    cancel: &CancellationToken,
) -> Result<Option<&'static str>> {
    let (connection, route) = (&core.connection, transfer.settings.route);
    let asked = match (transfer.settings.copy, route) {
        (Copier::Client, Route::Staged | Route::Gds) => {
            return Err(Error::invalid(format!(
                "the client's copy cannot take the {route} route, which is the daemon's; leave one of them as auto"
            )));
        }
        (Copier::Auto, Route::Staged | Route::Gds) => Copier::Daemon,
        (Copier::Auto, Route::Host) => Copier::Client,
        (Copier::Auto, Route::Auto) => core.copy,
        (copy, _) => copy,
    };
    let mut by_gpu = HashMap::<Uuid, Vec<(&Buffer, &GpuPlace)>>::new();
    for (buffer, place) in buffers.iter().filter_map(|it| Some((it, it.storage().gpu_place()?))) {
        let gpu = place.allocation.context.gpu().uuid();
        let why = match asked {
            Copier::Client => Some("that was asked for".into()),
            Copier::Daemon => obstacle(place, route),
            Copier::Auto => {
                obstacle(place, route).or_else(|| connection.copies.refusal(gpu, place.allocation.sharing?))
            }
        };
        match why {
            Some(why) => reaches.insert(buffer, Reach::Unreachable(why)),
            None => by_gpu.entry(gpu).or_default().push((buffer, place)),
        }
    }

    let mut why_daemon = None;
    for (gpu, buffers) in by_gpu {
        if asked == Copier::Auto {
            let choice =
                cancel.run_until_cancelled(choose(connection, transfer, (gpu, filesystem), &buffers));
            match choice.await.ok_or_else(Error::cancelled)? {
                Ok(why) => why_daemon = Some(why),
                Err(why) => {
                    buffers
                        .iter()
                        .for_each(|(buffer, _)| reaches.insert(buffer, Reach::Unreachable(why.clone())));
                    continue;
                }
            }
        }
        let imports = buffers.iter().map(|(buffer, _)| reach_ranges(connection, buffer, &transfer.segments));
        for ((buffer, _), reach) in buffers.iter().zip(futures::future::join_all(imports).await) {
            reaches.insert(buffer, reach?);
        }
    }

    match reaches.why_unreachable(buffers, true).filter(|_| asked == Copier::Daemon) {
        Some(why) => Err(Error::new(
            libc::EOPNOTSUPP,
            match route {
                Route::Auto => format!("the daemon cannot copy, since {why}; set copy to auto or client"),
                _ => format!("the {route} route cannot run, since {why}; the auto route can"),
            },
        )),
        None => Ok(why_daemon),
    }
}

/// Why the daemon copies, or else why the client does.
async fn choose(
    connection: &Arc<Connection>,
    transfer: &Transfer,
    (gpu, filesystem): (Uuid, u64),
    buffers: &[(&Buffer, &GpuPlace)],
) -> Result<&'static str, Arc<str>> {
    let work = work_of(connection, transfer, buffers);
    let (copier, why) = match work.obvious_choice() {
        Some(choice) => choice,
        None => {
            let offer = offer(connection, (gpu, filesystem, transfer.settings.direction)).await;
            if !offer.refusal.is_empty() {
                return Err(format!("the daemon cannot use the GPU: {}", offer.refusal).into());
            }
            work.choose(&offer, connection.copies.forgone.lock().entry(gpu).or_default())
        }
    };
    if copier == Copier::Daemon { Ok(why) } else { Err(why.into()) }
}
