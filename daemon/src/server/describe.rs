//! Answers Describe and DescribeCopy. These calls initialise CUDA, which blocks, but they
//! create no context.

use gpuferry_gpu::cufile;
use gpuferry_proto::{self as proto, Availability, Direction, Route, RouteState};

use crate::{base::DriveProfile, resource::GdsUse, session::SessionContext};

type State = (Availability, String);

fn unusable(why: &dyn ToString) -> State {
    (Availability::Unusable, why.to_string())
}

fn gds_on_host(context: &SessionContext) -> State {
    match (context.gpus.gds.of_host(), cufile::installed_version()) {
        (Some(Err(error)), _) => unusable(&error),
        (_, Err(error)) => unusable(&error),
        (Some(Ok(())), Ok(version)) => {
            (Availability::Usable, format!("cuFile {version}, on mounts that support it"))
        }
        (None, Ok(version)) => (
            Availability::Untried,
            format!("cuFile {version} is installed; the first large GPU transfer shows whether GDS works"),
        ),
    }
}

pub fn daemon(context: &SessionContext) -> proto::DescribeResponse {
    let state = |route: Route, (availability, reason): State| RouteState {
        route: route.into(),
        availability: availability.into(),
        reason,
    };
    let found = gpuferry_gpu::Gpu::all();
    let staged = match (&found, context.gpus.check_allowed()) {
        (_, Err(error)) => unusable(&error),
        (Err(error), _) => unusable(error),
        (Ok(gpus), _) => (Availability::Usable, format!("CUDA has {} GPU(s)", gpus.len())),
    };
    let gds = if staged.0 == Availability::Usable { gds_on_host(context) } else { staged.clone() };
    let libraries = found.is_ok().then(|| proto::GpuLibraries {
        cufile: cufile::library_path().map(|path| path.display().to_string()).unwrap_or_default(),
        stub: gpuferry_gpu::passed_over_stub().map(|path| path.display().to_string()).unwrap_or_default(),
        kernel_symbols_are_hidden: cufile::kernel_symbols_are_hidden(),
    });
    let in_smi_order = gpuferry_gpu::nvml::uuids().unwrap_or_default();
    let gpu = |gpu: gpuferry_gpu::Gpu| proto::Gpu {
        uuid: gpu.uuid().to_string(),
        name: gpu.name().unwrap_or_default(),
        index: in_smi_order.iter().position(|uuid| *uuid == Some(gpu.uuid())).map(|index| index as u32),
    };
    let host = (Availability::Usable, format!("by the {} engine", context.description.engine()));
    let drive = |(name, stored): (String, DriveProfile)| proto::Drive {
        name,
        profile: Some(stored.tuned),
        copy_costs: stored.copy_costs,
    };
    proto::DescribeResponse {
        drives: context.dispatcher.drives.reload_profiles().into_iter().map(drive).collect(),
        daemon: Some(context.describe()),
        gpus: found.into_iter().flatten().map(gpu).collect(),
        routes: vec![state(Route::Host, host), state(Route::Staged, staged), state(Route::Gds, gds)],
        libraries,
    }
}

pub fn copy(context: &SessionContext, request: &proto::DescribeCopyRequest) -> proto::DescribeCopyResponse {
    let uuid = request.gpu.parse().map_err(|_| "name a GPU by its UUID".to_owned());
    let gpu = match uuid.and_then(|uuid| context.gpus.find(uuid).map_err(|error| error.message)) {
        Ok(gpu) => gpu.uuid(),
        Err(refusal) => return proto::DescribeCopyResponse { refusal, ..Default::default() },
    };
    let (dispatcher, write) = (&context.dispatcher, request.direction() == Direction::Write);
    // The reads of a cached folder that can use GDS are those from the cache.
    let is_cached = |folder: &proto::Folder| folder.cache && folder.filesystem == request.filesystem;
    let reads_cache = !write && dispatcher.folders().iter().any(|listed| is_cached(&listed.description));
    let filesystem =
        dispatcher.shared.cache().filesystem().filter(|_| reads_cache).unwrap_or(request.filesystem);
    let (profile, used) = (dispatcher.drives.profile_of(filesystem), GdsUse { gpu, filesystem, write });
    let gds = match (gds_on_host(context).0, context.gpus.gds.of_use(used)) {
        _ if profile.tuned.gpu.is_some_and(|tuned| tuned.route() == Route::Staged) => Availability::Unusable,
        (Availability::Unusable, _) | (_, Some(Err(_))) => Availability::Unusable,
        (_, Some(Ok(()))) => Availability::Usable,
        (_, None) => Availability::Untried,
    };
    proto::DescribeCopyResponse {
        refusal: String::new(),
        has_context: context.gpus.is_open(gpu),
        gds: gds.into(),
        costs: profile.copy_costs,
    }
}
