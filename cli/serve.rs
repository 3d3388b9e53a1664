//! `gpuferry serve`.

use std::{
    collections::BTreeMap,
    env,
    io::{Write, stdin, stdout},
    os::fd::AsFd,
    panic,
    path::PathBuf,
    process::{Command, Stdio},
    sync::Arc,
};

use anyhow::Result;
use clap::builder::{OsStringValueParser, TypedValueParser};
use gpuferry_daemon::{
    Config, EngineChoice, FolderConfig, GpuContext, Launch, StartError, parse_gpu_context,
};

use crate::{connect::Daemon, print};

#[derive(clap::Args)]
pub struct Arguments {
    /// A TOML file of settings, which flags override. SIGHUP reloads its folders
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Serve a directory under a name, with an optional default device: host, the GPU number that
    /// nvidia-smi shows, or a UUID. May be repeated
    #[arg(long, value_name = "NAME=DIR[:DEVICE]", value_parser = OsStringValueParser::new().try_map(|flag| FolderConfig::parse(&flag)))]
    folder: Vec<(String, FolderConfig)>,
    /// Bind threads and memory to this NUMA node
    #[arg(long, alias = "numa_node", value_name = "N")]
    numa_node: Option<u32>,
    /// auto, io_uring or threads [default: auto]
    #[arg(long)]
    engine: Option<EngineChoice>,
    /// When to hold a context on a GPU, which takes about 500 MiB of its memory: start, first_use, or
    /// never, which leaves all copying to clients [default: first_use]
    #[arg(long, alias = "gpu_context", value_name = "WHEN", value_parser = parse_gpu_context)]
    gpu_context: Option<GpuContext>,
    /// Serve Prometheus metrics at HOST:PORT, at :PORT for every address, or at a PORT of the loopback address
    #[arg(long, value_name = "ADDR")]
    metrics: Option<String>,
    /// Only check the settings and the folders, and exit
    #[arg(long)]
    check: bool,
    /// Run as a client's child: print a line when listening, and stop when standard input ends
    #[arg(long, hide = true)]
    pub private: bool,
}

/// The configuration file's settings, overridden by the flags.
fn settings(arguments: &Arguments, socket: Option<PathBuf>) -> Result<Config, StartError> {
    let mut config = arguments.config.as_deref().map(Config::load).transpose()?.unwrap_or_default();
    let from_environment = env::var_os("GPUFERRY_SOCKET").filter(|path| !path.is_empty()).map(PathBuf::from);
    config.socket = socket.or(config.socket).or(from_environment);
    config.numa_node = arguments.numa_node.or(config.numa_node);
    config.metrics = arguments.metrics.clone().or(config.metrics);
    config.engine = arguments.engine.unwrap_or(config.engine);
    config.gpu_context = arguments.gpu_context.unwrap_or(config.gpu_context);
    let mut folders = BTreeMap::new();
    for (name, folder) in &arguments.folder {
        if folders.insert(name.clone(), folder.clone()).is_some() {
            return Err(StartError::Config(format!("two folders are named {name}; give each its own name")));
        }
    }
    config.folders.append(&mut folders);
    Ok(config)
}

pub fn run(arguments: Arguments, daemon: Daemon) -> Result<()> {
    let socket = daemon.socket.clone();
    let config = settings(&arguments, socket.clone())?;
    if arguments.check {
        return Ok(gpuferry_daemon::check(&config)?);
    }
    // Abort on panic: an unwinding thread would leave transfers hanging, but clients recover from an exit.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        report(info);
        std::process::abort();
    }));

    let mut launch = Launch::default();
    launch.version = print::VERSION.into();
    if arguments.private {
        launch.parent = Some(stdin().as_fd().try_clone_to_owned()?);
        launch.on_ready = Some(Box::new(|_| drop(writeln!(stdout(), "listening"))));
    } else {
        // A private daemon needs no probe: it uses a GPU only after its client has initialised CUDA.
        launch.gpu_probe = daemon.options()?.daemon_command.split_first().map(|(program, arguments)| {
            let mut probe = Command::new(program);
            probe.args(arguments).arg("gpus-ready").stdin(Stdio::null()).stdout(Stdio::null());
            probe
        });
        launch.reread = Some(Arc::new(move || settings(&arguments, socket.clone())));
    }
    Ok(gpuferry_daemon::serve(&config, launch)?)
}
