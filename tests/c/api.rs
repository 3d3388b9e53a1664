//! `libgpuferry.so`. The cases of the C program are in the `.c` files beside this one.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use crate::build::{PREFIX, WARNINGS, c_program, is_installed, output_of, source};
use crate::support::{cuda, daemon::Daemon, *};

const NO_PKG_CONFIG: &str = "it needs pkg-config";
const HAS_DAEMON: &str = "a daemon is running under /run/gpuferry";

static CASES: LazyLock<PathBuf> = LazyLock::new(|| {
    let files = ["support", "arguments", "gpu", "host", "lifetimes"].map(|name| format!("tests/c/{name}.c"));
    c_program("cases", &files.each_ref().map(String::as_str))
});

/// A C program that is given no daemon, and so starts a private one.
fn without_daemon(path: &Path, directory: &Path) -> Command {
    let mut command = Command::new(path);
    command.current_dir(directory).env("GPUFERRY_BIN", program()).env("STATE_DIRECTORY", directory);
    command.env_remove("GPUFERRY_SOCKET").env_remove("GPUFERRY_STRICT").env_remove("GPUFERRY_LOG");
    // The double's runtime is preloaded, and so comes before the sanitizer's.
    command.env("ASAN_OPTIONS", "detect_leaks=1:verify_asan_link_order=0:exitcode=23");
    command
}

fn case(name: &str, daemon: &Daemon) -> Command {
    let mut command = without_daemon(&CASES, &daemon.directory);
    command.arg(name).env("GPUFERRY_SOCKET", &daemon.socket);
    command
}

macro_rules! host_cases {
    ($($name:ident)*) => {$(
        #[test]
        fn $name() {
            require!(is_installed("pkg-config"), NO_PKG_CONFIG);
            let slow = scratch();
            let daemon =
                Daemon::configured(&format!("[folders.slow]\npath = {:?}\nbytes_per_second = '1M'", slow.path()));
            case(stringify!($name), &daemon).env("SLOW_FILE", slow.path().join("f")).succeeds();
        }
    )*};
}

host_cases! {
    every_mode_and_kind_of_memory many_files_and_many_segments open_files_and_descriptors
    small_reads_from_several_threads null_arguments bad_memory_and_options bad_transfers older_and_newer_structs
    timeouts_and_cancelling freeing_a_batch_stops_it freeing_in_any_order a_forked_child calls_during_exit
}

fn with_each_copier(name: &str) {
    require!(is_installed("pkg-config"), NO_PKG_CONFIG);
    require!(!cuda::gpus().is_empty(), cuda::NO_GPU);
    for copier in ["daemon", "client"] {
        case(name, &Daemon::start()).env("GPUFERRY_COPY", copier).succeeds();
    }
}

#[test]
fn gpu_round_trip() {
    with_each_copier("gpu_round_trip");
}

#[test]
fn gpu_stream_order() {
    with_each_copier("gpu_stream_order");
}

#[test]
fn the_leak_check_sees_the_librarys_allocations() {
    require!(is_installed("pkg-config"), NO_PKG_CONFIG);
    case("leaking", &Daemon::start()).fails(23, &["detected memory leaks"]);
}

#[test]
fn a_private_daemon_that_is_killed_is_replaced() {
    require!(is_installed("pkg-config"), NO_PKG_CONFIG);
    require!(no_system_daemon(), HAS_DAEMON);
    without_daemon(&CASES, scratch().path()).arg("a_private_daemon_that_is_killed").succeeds();
}

#[test]
fn the_example_runs_with_a_private_daemon_and_says_so() {
    require!(is_installed("pkg-config"), NO_PKG_CONFIG);
    require!(no_system_daemon(), HAS_DAEMON);
    let (example, directory) = (c_program("round_trip", &["examples/round_trip.c"]), scratch());
    let output = without_daemon(&example, directory.path()).arg("f").succeeds();
    assert_mentions(&String::from_utf8_lossy(&output.stdout), &["read 16777216 bytes by host", "the same"]);
    assert_mentions(&String::from_utf8_lossy(&output.stderr), &["using a private daemon"]);
    let expected = Vec::from_iter((0..16 * MIB).map(|index| (index % 251) as u8));
    assert_same(&fs::read(directory.path().join("f")).unwrap(), &expected);

    let mut quiet = without_daemon(&example, directory.path());
    assert!(quiet.arg("f").env("GPUFERRY_LOG", "off").succeeds().stderr.is_empty());
}

#[test]
fn the_library_exports_the_headers_functions_and_nothing_else() {
    let (library, header) = (PREFIX.join("lib/libgpuferry.so"), source("client/c/gpuferry.h"));
    let symbols = output_of(Command::new("nm").args(["-D", "--defined-only"]).arg(&library));
    let exported = BTreeSet::from_iter(symbols.lines().filter_map(|line| line.rsplit(' ').next()));
    let code = output_of(Command::new("cc").arg("-E").arg(header));
    let called = code.split('(').filter_map(|before| before.rsplit([' ', '*']).next());
    let declared = BTreeSet::from_iter(called.filter(|name| name.starts_with("gpuferry_")));
    assert!(declared.contains("gpuferry_connect"));
    assert_eq!(exported, declared);
    assert_mentions(
        &output_of(Command::new("readelf").arg("-d").arg(library)),
        &["[libgpuferry.so.0]", "NODELETE"],
    );
}

#[test]
fn a_cpp_program_links_through_the_header() {
    require!(is_installed("c++"), "it needs a C++ compiler");
    let (code, program) = (PREFIX.join("link.cc"), PREFIX.join("link"));
    let call = "gpuferry_submit(nullptr, nullptr, 0, GPUFERRY_ALL_STREAMS, nullptr)";
    fs::write(&code, format!("#include <gpuferry.h>\nint main() {{ return -{call}; }}\n")).unwrap();
    let mut compile = Command::new("c++");
    compile.current_dir(&*PREFIX).args(WARNINGS).args(["-std=c++11", "-Iinclude"]).arg(code);
    compile.args(["-Llib", "-lgpuferry", "-Wl,-rpath,$ORIGIN/lib", "-o"]).arg(&program).succeeds();
    Command::new(program).fails(libc::EINVAL, &[]);
}
