//! Compiling the programs. `tests/build` has made the library.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use crate::support::Run;

pub const WARNINGS: [&str; 4] = ["-Wall", "-Wextra", "-pedantic", "-Werror"];

pub fn source(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// A folder for all that is built, in which the library, its header and its pkg-config file are installed.
pub static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    let prefix = Path::new(env!("CARGO_TARGET_TMPDIR")).join("c");
    let _ = fs::remove_dir_all(&prefix);
    let library = Path::new(env!("CARGO_BIN_EXE_gpuferry")).with_file_name("libgpuferry_c.so");
    assert!(library.exists(), "{} is missing; run tests/build", library.display());
    for (target, name) in [
        (library, "lib/libgpuferry.so.0"),
        ("libgpuferry.so.0".into(), "lib/libgpuferry.so"),
        (source("client/c/gpuferry.h"), "include/gpuferry.h"),
        (source("client/c/gpuferry.pc"), "lib/pkgconfig/gpuferry.pc"),
    ] {
        fs::create_dir_all(prefix.join(name).parent().unwrap()).unwrap();
        symlink(target, prefix.join(name)).unwrap();
    }
    prefix
});

pub fn output_of(command: &mut Command) -> String {
    String::from_utf8(command.succeeds().stdout).unwrap()
}

pub fn is_installed(program: &str) -> bool {
    Command::new("sh").args(["-c", r#"command -v "$0""#, program]).output().unwrap().status.success()
}

/// Runs pkg-config, and splits what it prints into flags.
pub fn flags(pkg_config: &mut Command) -> Vec<String> {
    output_of(pkg_config.args(["--cflags", "--libs"])).split_whitespace().map(Into::into).collect()
}

/// Builds a C99 program with AddressSanitizer, whose leak check covers the library's allocations too.
pub fn c_program(name: &str, sources: &[&str]) -> PathBuf {
    let mut pkg_config = Command::new("pkg-config");
    pkg_config.env("PKG_CONFIG_PATH", PREFIX.join("lib/pkgconfig"));
    pkg_config.arg(format!("--define-variable=prefix={}", PREFIX.display())).arg("gpuferry");
    Command::new("cc")
        .args(["-std=c99", "-D_DEFAULT_SOURCE", "-O1", "-g", "-fsanitize=address", "-pthread"])
        .args(WARNINGS)
        .args(sources.iter().map(|path| source(path)))
        .args(flags(&mut pkg_config))
        .args(["-ldl", &format!("-Wl,-rpath,{}/lib", PREFIX.display()), "-o"])
        .arg(PREFIX.join(name))
        .succeeds();
    PREFIX.join(name)
}
