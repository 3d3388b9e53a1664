//! The `gpuferry` command. Apart from `serve` and `run`, every subcommand is an ordinary client of a daemon.

mod bench;
mod cache;
mod connect;
mod copy_costs;
mod cp;
mod doctor;
mod job;
mod json;
mod logging;
mod manuals;
mod observe;
mod pieces;
mod print;
mod read;
mod run;
mod serve;
mod signals;
mod status;
mod steering;
mod top;
mod trace;
mod tune;
mod usage;
mod watch;
mod write;

use std::{env, ffi::OsString, io};

use clap::{CommandFactory, Parser, Subcommand};

/// Moves bytes between files and GPU or host memory.
///
/// A file is an ordinary path, or FOLDER:relative/path for a folder that the daemon serves. Commands
/// use the daemon at --socket, else the nearest under /run/gpuferry, else a private one that ends with them.
#[derive(Parser)]
#[command(name = "gpuferry", bin_name = "gpuferry", version = print::VERSION, max_term_width = 100)]
struct Arguments {
    /// The daemon's socket [default: GPUFERRY_SOCKET]
    #[arg(long, global = true, value_name = "PATH")]
    socket: Option<std::path::PathBuf>,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a Python job, unedited, with its checkpoints and models going through the daemon
    Run(run::Arguments),
    /// Run the daemon
    Serve(serve::Arguments),
    /// Copy files or trees, atomically and durably, through host or GPU memory
    Cp(cp::Arguments),
    /// Write a file's bytes to standard output, through host or GPU memory
    Read(read::Arguments),
    /// Write standard input to a file, through host or GPU memory
    Write(write::Arguments),
    /// Measure how fast folders read or write. It takes the flags of DeepSpeed's ds_io
    Bench(Box<bench::Arguments>),
    /// Find the best settings for a drive. It takes the flags of DeepSpeed's ds_nvme_tune
    Tune(tune::Arguments),
    /// Run one worker process of bench or tune
    #[command(hide = true)]
    BenchWorker,
    /// Exit with status 75 if the GPUs wait for their fabric manager
    #[command(hide = true)]
    GpusReady,
    /// Warm, list or empty the read-through cache
    #[command(subcommand)]
    Cache(cache::Command),
    /// List the jobs that use the drives, and limit, demote or cancel one
    #[command(subcommand)]
    Job(job::Command),
    /// Show the daemon's folders, GPUs, routes and counters
    Status(status::Arguments),
    /// Check this host, its daemons and its folders, and say how to fix what is wrong
    Doctor(doctor::Arguments),
    /// Print each transfer as it ends, with the time of each stage
    Watch(watch::Arguments),
    /// Show live rates, queues and latency by job, drive and GPU, and steer jobs by keys
    Top(top::Arguments),
    /// Record or merge timelines for Perfetto
    #[command(subcommand)]
    Trace(trace::Command),
    /// Print a script that completes this command in a shell
    Completions { shell: clap_complete::Shell },
    /// Write the man pages
    #[command(hide = true)]
    ManPages { directory: std::path::PathBuf },
}

/// Runs the command line and returns its exit status: 0, 1 for a failure, 2 for bad usage, or a job's own.
/// `own_command` starts this same program, for a private daemon; empty means the current executable.
///
/// # Safety
/// No other thread reads or writes the environment meanwhile, since `serve` and `doctor` change it.
pub unsafe fn run(arguments: impl IntoIterator<Item = OsString>, own_command: Vec<OsString>) -> u8 {
    let mut problems = usage::Problems::default();
    let Arguments { socket, command } = match problems.parse(arguments.into_iter().collect()) {
        Ok(arguments) => arguments,
        Err(error) => {
            let _ = error.print();
            return error.exit_code() as u8;
        }
    };
    logging::start(matches!(&command, Command::Serve(serve) if !serve.private));
    let daemon = connect::Daemon { socket, own_command };
    // Otherwise cuFile leaves a cufile.log in the working directory.
    if matches!(command, Command::Serve(_) | Command::Doctor(_))
        && env::var_os("CUFILE_LOGFILE_PATH").is_none()
    {
        // SAFETY: as the caller promised.
        unsafe { env::set_var("CUFILE_LOGFILE_PATH", "/dev/null") };
    }
    let result = match command {
        Command::Run(arguments) => match run::run(&arguments, daemon) {
            Ok(status) => return status,
            Err(error) => Err(error),
        },
        Command::Serve(arguments) => serve::run(arguments, daemon),
        Command::GpusReady => {
            let is_early = matches!(gpuferry_gpu::Gpu::all(), Err(gpuferry_gpu::Error::NotReady));
            return if is_early { gpuferry_gpu::NOT_READY_STATUS } else { 0 };
        }
        Command::Doctor(arguments) => doctor::run(&arguments, &daemon),
        Command::Completions { shell } => manuals::completions(Arguments::command(), shell),
        Command::ManPages { directory } => manuals::man_pages(Arguments::command(), &directory),
        Command::Cp(arguments) => cp::run(&arguments, daemon),
        Command::Read(arguments) => read::run(&arguments, daemon),
        Command::Write(arguments) => write::run(&arguments, daemon),
        Command::Bench(arguments) => bench::run(&arguments, problems, &daemon),
        Command::Tune(arguments) => tune::run(&arguments, problems, &daemon),
        Command::Watch(arguments) => watch::run(&arguments, &daemon),
        Command::Top(arguments) => top::run(&arguments, &daemon),
        Command::Trace(command) => trace::run(&command, &daemon),
        Command::Cache(command) => cache::run(&command, &daemon),
        Command::Job(command) => job::run(&command, &daemon),
        Command::BenchWorker => bench::work(&daemon),
        Command::Status(arguments) => status::run(&arguments, daemon),
    };
    let Err(error) = result else { return 0 };
    // The reader closed the pipe, as `head` does, which is not a failure.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        return 0;
    }
    // Clean-up is done. Die from the signal, so that a calling shell loop stops too.
    if let Some(&signals::Interrupted(signal)) = error.downcast_ref() {
        let _ = signal_hook::low_level::emulate_default_handler(signal);
    }
    print::error(&error);
    let is_usage = error.is::<usage::Problems>()
        || matches!(error.downcast_ref(), Some(gpuferry_daemon::StartError::Config(_)));
    if is_usage { 2 } else { 1 }
}
