//! The C++ form of the protocol, with gRPC's own C++ library.

use std::{path::PathBuf, process::Command};

use crate::build::{PREFIX, flags, is_installed, source};
use crate::support::{daemon::Daemon, *};

fn build_example() -> PathBuf {
    let plugin = r#"--plugin=protoc-gen-grpc="$(command -v grpc_cpp_plugin)""#;
    let generate = format!(r#"protoc -I"$0" --cpp_out=. --grpc_out=. {plugin} gpuferry/v1/ferry.proto"#);
    Command::new("sh").current_dir(&*PREFIX).args(["-c", &generate]).arg(source("proto/cpp")).succeeds();
    // As one unit, gRPC's headers are parsed only once. GNU's dialect defines the most macros.
    Command::new("c++")
        .current_dir(&*PREFIX)
        .args(["-std=gnu++17", "-I.", "-include", "gpuferry/v1/ferry.pb.cc"])
        .args(["-include", "gpuferry/v1/ferry.grpc.pb.cc", "-o", "plain_grpc"])
        .arg(source("examples/plain_grpc.cc"))
        .args(flags(Command::new("pkg-config").args(["grpc++", "protobuf"])))
        .succeeds();
    PREFIX.join("plain_grpc")
}

#[test]
fn a_cpp_program_moves_bytes_and_reads_an_errno() {
    require!(["c++", "pkg-config", "grpc_cpp_plugin"].into_iter().all(is_installed), "it needs gRPC for C++");
    let (program, daemon) = (build_example(), Daemon::start());
    let example = |path| {
        let mut command = Command::new(&program);
        command.arg(&daemon.socket).args(["data", path]);
        command
    };
    let output = String::from_utf8(example("f").succeeds().stdout).unwrap();
    assert_mentions(&output, &["wrote 4194304 bytes and read 4194304", "the bytes are the same"]);
    let written = daemon.get("f");
    assert!(written.len() == 4 * MIB && written.chunks(4096).all(|page| page.iter().any(|&byte| byte != 0)));
    example("missing/f").fails(1, &["missing/f", &format!("(errno {})", libc::ENOENT)]);
}
