//! The flags of `bench`, a superset of ds_io's. Values are taken as text and parsed here, so that all invalid
//! ones can be reported together.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
    path::Path,
};

use gpuferry_client::{Copier, Device, Route, WriteMode, proto};
use gpuferry_os::{size, text::printable};

use super::plan::{Engine, Mapping, Pass, Plan, Settings, Setup};
use crate::usage::{Problems, duration, lenient};

#[derive(clap::Args, Clone)]
#[command(rename_all = "snake_case", args_override_self = true, infer_long_args = true, mut_args = lenient)]
pub struct Arguments {
    /// The directory to measure: a path, or FOLDER: for one that the daemon serves
    #[arg(long, value_name = "DIR")]
    folder: Option<OsString>,
    /// One process for each directory, with the GPU that it uses under --gpu. List or repeat them
    #[arg(long, value_name = "DIR:ID", num_args = 1..)]
    folder_to_device_mapping: Vec<OsString>,
    /// Processes that use --folder. Under --gpu, process N uses GPU N [default: 1]
    #[arg(long, value_name = "N")]
    multi_process: Option<String>,
    /// Bytes that each process moves in each loop, such as 400M or 1G. Required
    #[arg(long, value_name = "SIZE")]
    io_size: Option<String>,
    /// Measure reads [default: writes]. In a read-only or full folder, a file that is there is read
    #[arg(long)]
    read: bool,
    /// Bytes in each I/O [default: 1M]
    #[arg(long, value_name = "SIZE")]
    block_size: Option<String>,
    /// I/Os in flight for each parallel part [default: 32]
    #[arg(long, value_name = "N")]
    queue_depth: Option<String>,
    /// Split each transfer into this many parts, which run in parallel [default: 1]
    #[arg(long, value_name = "N")]
    io_parallel: Option<String>,
    /// Submit each I/O to the kernel in a separate system call
    #[arg(long)]
    single_submit: bool,
    /// Let the queue run empty before filling it again
    #[arg(long)]
    sequential_requests: bool,
    /// Timed loops [default: 3, or as many as fit in --time_limit]
    #[arg(long, value_name = "N")]
    loops: Option<String>,
    /// Loops before the timed ones [default: 1]
    #[arg(long, value_name = "N")]
    warmup_loops: Option<String>,
    /// Count the warm-up loops too
    #[arg(long)]
    include_warmup_time: bool,
    /// Use another file in each loop
    #[arg(long)]
    different_file_each_iteration: bool,
    /// Check every byte after each loop, outside the timing, and fail on a wrong one
    #[arg(long)]
    validate: bool,
    /// Use GPU memory, by the staged route
    #[arg(long)]
    gpu: bool,
    /// The same as --route gds
    #[arg(long)]
    use_gds: bool,
    /// Through the daemon: aio_handle (an open file), aio_basic (by path), torch_fastio (from ordinary
    /// memory). Baselines without it: torch_io or buffered (the page cache), direct (O_DIRECT on
    /// --io_parallel threads) [default: aio_handle]
    #[arg(long)]
    engine: Option<String>,
    /// The same as --engine aio_handle
    #[arg(long)]
    handle: bool,
    /// The size of torch_fastio's double buffer [default: 64M]
    #[arg(long, value_name = "SIZE")]
    fast_io_size: Option<String>,
    /// Has no effect here
    #[arg(long)]
    slow_bounce_buffer: bool,
    /// Has no effect here
    #[arg(long)]
    torch_legacy_save: bool,
    /// Has no effect here
    #[arg(long)]
    use_accelerator_pin_memory: bool,

    /// Under --gpu: staged, gds or auto
    #[arg(long, help_heading = "Beyond ds_io")]
    route: Option<String>,
    /// Under --gpu, who copies: daemon, client or auto. With the last two, --route defaults to auto
    #[arg(long, help_heading = "Beyond ds_io")]
    copy: Option<String>,
    /// Move the blocks in random order, each as a transfer of its own
    #[arg(long, help_heading = "Beyond ds_io")]
    random: bool,
    /// Read this share of the blocks and write the rest, each as a transfer of its own
    #[arg(long, value_name = "N", help_heading = "Beyond ds_io")]
    read_percent: Option<String>,
    /// What each write waits for: in_place (no fsync), sync or atomic [default: in_place]
    #[arg(long, help_heading = "Beyond ds_io")]
    mode: Option<String>,
    /// Stop the timed loops after this long
    #[arg(long, value_name = "SECONDS", help_heading = "Beyond ds_io")]
    time_limit: Option<String>,
    /// Sync the file and drop it from the page cache before each loop
    #[arg(long, help_heading = "Beyond ds_io")]
    flush_page_cache: bool,
    /// Print one JSON object
    #[arg(long, help_heading = "Beyond ds_io")]
    pub json: bool,
}

impl Arguments {
    /// Builds the plan. Invalid values are recorded in `problems` and replaced by defaults.
    pub fn plan(&self, problems: &mut Problems) -> Plan {
        let mut notes = Vec::new();
        let (setup, settings) = (self.setup(problems), self.settings(problems, &mut notes));
        let time_limit = problems.value("time_limit", self.time_limit.as_deref(), duration);
        let loops = problems.number("loops", self.loops.as_deref(), 1, u32::MAX);
        let warmup_loops =
            problems.number("warmup_loops", self.warmup_loops.as_deref(), 0, u32::MAX).unwrap_or(1);
        let read_percent = problems.number("read_percent", self.read_percent.as_deref(), 0, 100);
        let (route, copy) = self.route(problems);
        let pass = Pass {
            read_percent: read_percent.unwrap_or(if self.read { 100 } else { 0 }),
            random: self.random,
            by_block: self.random || self.read_percent.is_some(),
            settings,
            route,
            copy,
            mode: problems.value("mode", self.mode.as_deref(), str::parse).unwrap_or(WriteMode::InPlace),
        };
        let all_loops = loops.unwrap_or(3).saturating_add(warmup_loops);
        let files = if self.different_file_each_iteration { all_loops.max(2) } else { 1 };
        let mut plan = Plan {
            mappings: self.mappings(problems),
            setup: Setup { files, ..setup },
            pass,
            loops: loops.unwrap_or(if time_limit.is_some() { u32::MAX } else { 3 }),
            warmup_loops,
            include_warmup: self.include_warmup_time,
            time_limit,
            notes,
        };
        self.check_conflicts(&plan, problems);
        self.note_unused_flags(&mut plan);
        plan
    }

    fn setup(&self, problems: &mut Problems) -> Setup {
        if self.io_size.is_none() {
            problems.add("--io_size is required, such as --io_size 1G");
        }
        Setup {
            engine: problems.value("engine", self.engine.as_deref(), str::parse).unwrap_or(Engine::Handle),
            io_size: problems.size("io_size", self.io_size.as_deref()).unwrap_or(1),
            fast_io_size: problems.size("fast_io_size", self.fast_io_size.as_deref()).unwrap_or(64 << 20),
            files: 1,
            validate: self.validate,
            flush: self.flush_page_cache,
        }
    }

    fn settings(&self, problems: &mut Problems, notes: &mut Vec<String>) -> Settings {
        let block = problems.value("block_size", self.block_size.as_deref(), |text| {
            let bytes = Some(size::parse(text)?).filter(|&it| it > 0 && it.is_multiple_of(512));
            bytes.ok_or("it must be a multiple of 4K".into())
        });
        let mut count =
            |flag, text: &Option<String>| problems.number(flag, text.as_deref(), 1, u32::MAX).map(u64::from);
        let sizes = [
            block.unwrap_or(1 << 20),
            count("queue_depth", &self.queue_depth).unwrap_or(32),
            count("io_parallel", &self.io_parallel).unwrap_or(1),
        ];
        let Self { single_submit, sequential_requests, .. } = *self;
        Settings { single_submit, sequential_requests, ..Settings::default() }.within_bounds(sizes, notes)
    }

    fn route(&self, problems: &mut Problems) -> (Route, Copier) {
        let copy = problems.value("copy", self.copy.as_deref(), str::parse);
        let named = problems.value("route", self.route.as_deref(), str::parse);
        if self.use_gds && named.is_some_and(|route| route != Route::Gds) {
            problems.add("--use_gds means --route gds; give one of them");
        }
        let default_route = match copy {
            _ if !self.gpu => Route::Host,
            None | Some(Copier::Daemon) => Route::Staged,
            Some(Copier::Auto | Copier::Client) => Route::Auto,
        };
        let copy = copy.unwrap_or_default();
        let route = if self.use_gds { Route::Gds } else { named.unwrap_or(default_route) };
        match (route, self.gpu) {
            (Route::Staged | Route::Gds, false) => problems.add(format!("the {route} route needs --gpu")),
            (_, false) if copy != Copier::Auto => problems.add(format!("--copy {copy} needs --gpu")),
            (Route::Staged | Route::Gds, true) if copy == Copier::Client => problems
                .add(format!("the client's copy cannot take the {route} route; leave one of them out")),
            (Route::Host, true) if copy != Copier::Client => {
                problems.add("the host route cannot reach GPU memory; leave out --gpu")
            }
            _ => {}
        }
        (route, copy)
    }

    fn mappings(&self, problems: &mut Problems) -> Vec<Mapping> {
        let count = problems.number("multi_process", self.multi_process.as_deref(), 1, 256).unwrap_or(1);
        let mut pairs: Vec<(OsString, String)> = Vec::new();
        for mapping in &self.folder_to_device_mapping {
            let bytes = mapping.as_bytes();
            let colon = bytes.iter().rposition(|&byte| byte == b':');
            match colon.map(|colon| (&bytes[..colon], &bytes[colon + 1..])) {
                Some((folder @ [_, ..], id @ [_, ..])) => {
                    pairs.push((OsStr::from_bytes(folder).into(), String::from_utf8_lossy(id).into()))
                }
                _ => problems.add(format!(
                    "--folder_to_device_mapping '{}': expected DIR:ID, such as /mnt/nvme0:0",
                    printable(mapping)
                )),
            }
        }
        match (&self.folder, self.folder_to_device_mapping.is_empty()) {
            (Some(folder), true) => pairs.extend((0..count).map(|id| (folder.clone(), id.to_string()))),
            (None, false) => {}
            _ => problems.add("give either --folder or --folder_to_device_mapping"),
        }
        let mapping = |(folder, id): (OsString, String)| {
            check_folder(&folder, problems);
            let id = self.gpu.then_some(id);
            let device = problems.value("folder_to_device_mapping", id.as_deref(), |id| {
                let gpu = id.parse().ok().filter(|&it| it != Device::Host);
                gpu.ok_or("expected a GPU's number or UUID".into())
            });
            Mapping { folder, file: None, device: device.unwrap_or(Device::Host) }
        };
        pairs.into_iter().map(mapping).collect()
    }

    fn check_conflicts(&self, plan: &Plan, problems: &mut Problems) {
        let (Setup { engine, io_size, .. }, pass) = (plan.setup, plan.pass);
        let mut refuse = |conflicts: bool, why: &str| _ = conflicts.then(|| problems.add(why));
        refuse(self.read && self.read_percent.is_some(), "give either --read or --read_percent");
        refuse(
            self.handle && engine != Engine::Handle,
            "--handle means --engine aio_handle; give one of them",
        );
        refuse(
            !plan.setup.can_read() && pass.reads(),
            "torch_fastio only writes; use another engine to read",
        );
        refuse(
            pass.by_block && matches!(engine, Engine::Basic | Engine::FastIo),
            "--random and --read_percent need aio_handle or a baseline as the engine",
        );
        if pass.mode == WriteMode::Atomic {
            refuse(
                pass.by_block,
                "an atomic write replaces a whole file; use --mode sync with --random or --read_percent",
            );
            refuse(engine.is_baseline(), "the baselines have no atomic mode; use --mode sync");
        }
        let is_misaligned = engine == Engine::Direct && !io_size.is_multiple_of(4096);
        refuse(is_misaligned, "--engine direct needs an --io_size that is a multiple of 4K");
    }

    fn note_unused_flags(&self, Plan { setup, pass, notes, .. }: &mut Plan) {
        let mut note = |is_given: bool, flag: &str, why: &str| {
            notes.extend(is_given.then(|| format!("--{flag} has no effect: {why}; leave it out")));
        };
        let why = "the daemon pins its bounce buffers once, ahead of the timing";
        note(self.slow_bounce_buffer, "slow_bounce_buffer", why);
        note(self.torch_legacy_save, "torch_legacy_save", "no engine pickles its data");
        let why = "host buffers always come from gpuferry";
        note(self.use_accelerator_pin_memory, "use_accelerator_pin_memory", why);
        let is_fast_io = setup.engine == Engine::FastIo;
        note(self.fast_io_size.is_some() && !is_fast_io, "fast_io_size", "it is for --engine torch_fastio");
        let why = "each mapping has one process";
        note(self.multi_process.is_some() && self.folder.is_none(), "multi_process", why);
        note(self.mode.is_some() && !pass.writes(), "mode", "nothing is written");
        if setup.engine.is_baseline() {
            let why = "a baseline makes one plain call at a time on each thread";
            note(self.queue_depth.is_some(), "queue_depth", why);
            note(self.single_submit, "single_submit", why);
            note(self.sequential_requests, "sequential_requests", why);
        }
        if setup.engine.is_baseline() || is_fast_io {
            let why = "this engine copies through host memory itself";
            note(self.use_gds, "use_gds", why);
            note(self.route.is_some(), "route", why);
            note(self.copy.is_some(), "copy", why);
        }
    }
}

/// Checks that a path is a directory. A `FOLDER:` name passes, since only the daemon can check it.
fn check_folder(folder: &OsStr, problems: &mut Problems) {
    let names_folder =
        folder.to_string_lossy().split_once(':').is_some_and(|(name, _)| proto::is_folder_name(name));
    let why = match Path::new(folder).metadata() {
        Ok(metadata) if metadata.is_dir() => return,
        _ if names_folder => return,
        Ok(_) => "it is a file".into(),
        Err(error) => error.to_string(),
    };
    problems.add(format!("cannot measure '{}': {why}; name a directory", printable(folder)));
}
