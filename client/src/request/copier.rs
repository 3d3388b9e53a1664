//! Decides who copies each GPU buffer of a transfer, and has the daemon import those that it will copy.

use std::{collections::HashMap, sync::Arc};

use gpuferry_gpu::{Sharing, Uuid};

use super::Request;
use super::buffers::{Access, register_current};
use super::choice::Work;
use crate::daemons::Target;
use crate::model::{Buffer, Error, GpuMemory, Result, Transfer, cancellable, error};
use crate::proto::{self, Availability, Copier, Direction, Route};
use crate::wire::{Connection, OfferKey};

/// PyTorch maps its expandable segments in chunks of this size.
const USUAL_CHUNK: u64 = 20 << 20;

/// What the daemon says it can copy. One that is too old to answer counts as having measured nothing.
async fn offer(connection: &Connection, key: OfferKey) -> Arc<proto::DescribeCopyResponse> {
    let ask = async {
        let (gpu, filesystem, direction) = (key.0.to_string(), key.1, key.2.into());
        let request = proto::DescribeCopyRequest { gpu, filesystem, direction };
        Some(connection.calls().ok()?.describe_copy(request).await.ok()?.into_inner())
    };
    connection.copy_info.offer(key, ask).await
}

/// Whether a large read might go by `gds`, as far as is known.
pub(crate) async fn gds_is_possible(target: &Target, gpu: Uuid, filesystem: u64) -> bool {
    let is_refused = |&sharing| target.connection.copy_info.refusal(gpu, sharing).is_some();
    if [Sharing::Handle, Sharing::Descriptors].iter().any(is_refused)
        || target.options().copy == Copier::Client
    {
        return false;
    }
    let offer = offer(&target.connection, (gpu, filesystem, Direction::Read)).await;
    offer.refusal.is_empty() && offer.gds() != Availability::Unusable
}

/// Why an import cannot work, if that is known without trying. If the caller named a route that only the
/// daemon can run, even an allocation that may expose its neighbours is shared.
fn obstacle(memory: &GpuMemory, route: Route) -> Option<Arc<str>> {
    if memory.allocation.sharing.is_none() {
        return Some(gpuferry_gpu::Error::NotExportable.to_string().into());
    }
    let would_expose =
        memory.allocation.may_expose_neighbours() && !matches!(route, Route::Staged | Route::Gds);
    would_expose.then(|| {
        "its allocation is no multiple of 2 MiB, so CUDA IPC could expose the memory beside it".into()
    })
}

fn work_of(connection: &Arc<Connection>, transfer: &Transfer, buffers: &[(&Buffer, &GpuMemory)]) -> Work {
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
    for (buffer, memory) in buffers {
        work.is_long_lived &= memory.is_long_lived();
        work.imports += match memory.allocation.sharing {
            _ if buffer.registrations().slot(connection).initialized() => 0,
            Some(Sharing::Descriptors) => (buffer.len() as u64).div_ceil(USUAL_CHUNK),
            _ => 1,
        };
    }
    work
}

/// Adds the request's GPU buffers to its access map: registered if the daemon copies them, and staged if the
/// client does. If `auto` chose the daemon, returns why.
pub(crate) async fn assign(request: &mut Request<'_>) -> Result<Option<&'static str>> {
    let Request { target, transfer, buffers, status, filesystem, ref mut access, .. } = *request;
    let (connection, route) = (&target.connection, transfer.settings.route);
    let asked = match (transfer.settings.copy, route) {
        (Copier::Client, Route::Staged | Route::Gds) => {
            return Err(Error::invalid(format!(
                "the client's copy cannot take the {route} route, which is the daemon's; leave one of them as auto"
            )));
        }
        (Copier::Auto, Route::Staged | Route::Gds) => Copier::Daemon,
        (Copier::Auto, Route::Host) => Copier::Client,
        (Copier::Auto, Route::Auto) => target.options().copy,
        (copy, _) => copy,
    };
    let mut by_gpu = HashMap::<Uuid, Vec<(&Buffer, &GpuMemory)>>::new();
    for (buffer, memory) in buffers.iter().filter_map(|it| Some((it, it.storage().gpu_memory()?))) {
        let gpu = memory.allocation.context.gpu().uuid();
        let why = match asked {
            Copier::Client => Some("that was asked for".into()),
            Copier::Daemon => obstacle(memory, route),
            Copier::Auto => obstacle(memory, route)
                .or_else(|| connection.copy_info.refusal(gpu, memory.allocation.sharing?)),
        };
        match why {
            Some(why) => access.insert(buffer, Access::Staged(why)),
            None => by_gpu.entry(gpu).or_default().push((buffer, memory)),
        }
    }

    let mut why_daemon = None;
    for (gpu, buffers) in by_gpu {
        if asked == Copier::Auto {
            let mut work = work_of(connection, transfer, &buffers);
            // The read-through cache takes the place of the page cache, and can use GDS.
            work.is_cached &=
                !connection.daemon().folders.iter().any(|it| it.cache && it.filesystem == filesystem);
            let choice = choose(connection, work, (gpu, filesystem, transfer.settings.direction));
            match cancellable(&status.cancel, choice).await? {
                Ok(why) => why_daemon = Some(why),
                Err(why) => {
                    buffers.iter().for_each(|(buffer, _)| access.insert(buffer, Access::Staged(why.clone())));
                    continue;
                }
            }
        }
        let imports =
            buffers.iter().map(|(buffer, _)| register_current(connection, buffer, &transfer.segments));
        for ((buffer, _), imported) in buffers.iter().zip(futures::future::join_all(imports).await) {
            access.insert(buffer, imported?);
        }
    }

    match access.why_staged(buffers, true).filter(|_| asked == Copier::Daemon) {
        None => Ok(why_daemon),
        Some(why) if route != Route::Auto => Err(Error::route_cannot_run(route, why)),
        Some(why) => {
            Err(error!(EOPNOTSUPP, "the daemon cannot copy, since {why}; set copy to auto or client"))
        }
    }
}

/// `Ok` with the reason if the daemon should copy, and `Err` with the reason if the client should.
async fn choose(connection: &Connection, work: Work, key: OfferKey) -> Result<&'static str, Arc<str>> {
    let (copier, why) = match work.obvious_choice() {
        Some(choice) => choice,
        None => {
            let offer = offer(connection, key).await;
            if !offer.refusal.is_empty() {
                return Err(format!("the daemon cannot use the GPU: {}", offer.refusal).into());
            }
            work.choose(&offer, connection.copy_info.missed_savings.lock().entry(key.0).or_default())
        }
    };
    if copier == Copier::Daemon { Ok(why) } else { Err(why.into()) }
}
