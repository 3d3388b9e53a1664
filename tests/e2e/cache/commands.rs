//! What operators see of the cache, and how they steer it.

use std::{fs, os::unix::fs::symlink};

use serde_json::{Value, json};

use super::faults::flip_byte;
use super::*;
use crate::metrics::{address_of, get};
use crate::support::fuse::Fuse;

fn output(daemon: &Daemon, arguments: &str) -> String {
    String::from_utf8(daemon.command(arguments).succeeds().stdout).unwrap()
}

/// Each cached file's path beneath the source, its cached bytes, and whether it is stale.
fn listed(host: &Host, daemon: &Daemon) -> Value {
    let describe = |file: &Value| {
        let path = Path::new(file["path"].as_str().unwrap()).strip_prefix(&host.source).unwrap();
        json!([path, file["cached_bytes"], file["stale"]])
    };
    let mut files =
        Vec::from_iter(daemon.command("cache list --json").json().as_array().unwrap().iter().map(describe));
    files.sort_by_key(Value::to_string);
    files.into()
}

#[test]
fn warm_list_and_drop_follow_the_links_of_a_downloaded_model() {
    let host = Host::new("max_bytes = '100M'");
    let daemon = host.serve();
    ["blobs", "snapshot"].iter().for_each(|name| fs::create_dir(host.source.join(name)).unwrap());
    let [weights, _, _] = [("blobs/1", 2 * BLOCK + 5), ("snapshot/empty", 0), ("other\x1b[2J", 7)]
        .map(|(name, len)| host.put(name, 1, len));
    symlink("../blobs/1", host.source.join("snapshot/weights")).unwrap();

    assert_mentions(
        &output(&daemon, "cache warm far:snapshot"),
        &["warmed 2 files, 8.00 MiB", "0 B had been cached"],
    );
    assert_eq!(load(&daemon.client(), "far:snapshot/weights", &weights), weights.len());
    let again = daemon.command("cache warm --json").arg(&host.source).json();
    assert_eq!((&again["files"], &again["bytes_from_cache"]), (&json!(3), &json!(weights.len())));
    host.put("other\x1b[2J", 2, 9);
    assert_eq!(listed(&host, &daemon), json!([["blobs/1", weights.len(), false], ["other\x1b[2J", 7, true]]));
    let table = output(&daemon, "cache list");
    assert_mentions(
        &table,
        &["8.00 MiB  100%", "reused", "stale", r"other\u{1b}[2J", "2 files", "of 50.00 MiB used"],
    );

    assert_eq!(output(&daemon, "cache drop far:snapshot"), "dropped 1 file, 8.00 MiB\n");
    assert_eq!(load(&daemon.client(), "far:blobs/1", &weights), 0);
    fs::remove_dir_all(host.source.join("blobs")).unwrap();
    assert_eq!(output(&daemon, "cache drop far:blob"), "dropped 0 files, 0 B\n");
    daemon.command("cache drop").arg(host.source.join("blobs/1")).succeeds();
    assert_eq!(listed(&host, &daemon), json!([["other\x1b[2J", 7, true]]));
    daemon.command("cache drop --all").succeeds();
    assert_eq!((listed(&host, &daemon), host.blocks().len()), (json!([]), 0));
}

#[test]
fn warm_says_what_it_cannot_do_and_does_the_rest() {
    let host = Host::new("max_bytes = '16M'");
    let daemon = host.serve();
    let [small, ..] = [("small", 10), ("large", 5 * BLOCK), ("awkward", 4 * BLOCK)]
        .map(|(name, len)| host.put(name, 1, len));
    daemon
        .command("cache warm far:large")
        .fails(1, &["20.00 MiB and the cache holds 16.00 MiB", "raise cache.max_bytes"]);
    daemon.command("cache warm far:awkward").fails(1, &["cannot cache far:awkward", "no room"]);
    fs::create_dir(host.source.join("many")).unwrap();
    (0..1500).for_each(|index| drop(host.put(&format!("many/{index}"), 1, 1000)));
    daemon.command("cache warm far:many").fails(1, &["do not all fit"]);
    daemon.put("near", b"x");
    daemon
        .command("cache warm near")
        .fails(1, &["data:near is in no folder that the daemon caches", "cache = true"]);
    let mixed = daemon.command("cache warm far:missing far:small").output().unwrap();
    assert_mentions(
        &String::from_utf8_lossy(&mixed.stderr),
        &["missing: No such file", "1 file could not be cached"],
    );
    assert_eq!((mixed.status.code(), load(&daemon.client(), "far:small", &small)), (Some(1), 10));

    let plain = Daemon::start();
    for arguments in ["cache list", "cache drop --all", "cache warm ."] {
        plain.command(arguments).fails(1, &["has no cache", "[cache]"]);
    }
    plain.command("cache drop").fails(2, &["PATH"]);
}

#[test]
fn warm_shows_its_progress() {
    let Some(fuse) = Fuse::with(&["--read-rate=20M"]) else { return };
    let host = Host::on(fuse.point.path(), "");
    host.put("f", 1, 8 * BLOCK);
    let progress = host.serve().command("cache warm far:f").succeeds().stderr;
    assert_mentions(&String::from_utf8_lossy(&progress), &["warming: ", " of 32.00 MiB"]);
}

#[test]
fn verify_finds_and_removes_a_block_that_has_gone_bad() {
    let host = Host::new("");
    let (bytes, daemon) = (host.put("f", 1, 3 * BLOCK), host.serve());
    load(&daemon.client(), "far:f", &bytes);
    assert_mentions(&output(&daemon, "cache list --verify"), &["every block matches"]);
    flip_byte(&host.blocks()[1], 12345).unwrap();
    let verified = daemon.command("cache list --verify").output().unwrap();
    assert_mentions(&String::from_utf8_lossy(&verified.stderr), &["removed 1 bad block"]);
    assert_eq!((verified.status.code(), listed(&host, &daemon)), (Some(1), json!([["f", 2 * BLOCK, false]])));
}

#[test]
fn a_damaged_block_or_a_stray_directory_hides_no_file_from_drop() {
    let host = Host::new("");
    let (bytes, daemon) = (host.put("f", 1, 3 * BLOCK), host.serve());
    load(&daemon.client(), "far:f", &bytes);
    let last = host.blocks().into_iter().find(|path| path.to_str().unwrap().ends_with("-2")).unwrap();
    fs::File::create(&last).unwrap();
    let stray = last.with_file_name(format!("{:032}-0", 0));
    fs::create_dir(&stray).unwrap();
    assert_eq!(output(&daemon, "cache drop far:f"), "dropped 1 file, 8.00 MiB\n");
    assert_eq!(
        (output(&daemon, "cache drop /"), host.blocks()),
        ("dropped 0 files, 0 B\n".into(), vec![stray])
    );
}

#[test]
fn status_cp_and_the_metrics_show_what_was_saved() {
    let host = Host::new("directories = ['a']\nmax_bytes = '3M'");
    let daemon = Daemon::with(|serve| host.add_to(serve.args(["--metrics", "0"])));
    for name in ["1", "2", "3"] {
        load(&daemon.client(), format!("far:{name}"), &host.put(name, 1, MIB));
    }
    assert_eq!(daemon.command("cp --json far:3 copy").json()["bytes_from_cache"], MIB);
    assert_mentions(
        &output(&daemon, "status"),
        &[", cached)", "of 3.00 MiB used", "1.00 MiB from the cache; 3.00 MiB missed"],
    );
    assert_eq!(daemon.command("status --json").json()["cache"]["evictions"], 1);
    let metrics = get(&address_of(&daemon), "/metrics").unwrap();
    let series = [
        "cache_hits_total 1\n",
        "cache_fills_total 3\n",
        "cache_evictions_total 1\n",
        "saved_bytes_total 1048576\n",
    ];
    assert_mentions(&metrics, &series);
    assert_mentions(&metrics, &["gpuferry_cache_failing{directory=\"0\"} 0\n"]);
}

#[test]
fn doctor_suggests_the_cache_for_a_network_folder() {
    let Some(fuse) = Fuse::mount() else { return };
    let report =
        |daemon: &Daemon| String::from_utf8(daemon.command("doctor").output().unwrap().stdout).unwrap();
    assert!(!report(&Host::on(fuse.point.path(), "").serve()).contains("WARN  cache"));
    let host = Host::new("");
    let beside_cache =
        Daemon::with(|serve| host.add_to(serve.arg(format!("--folder=nfs={}", fuse.point.path().display()))));
    assert_mentions(
        &report(&beside_cache),
        &["nfs: each load reads the network filesystem again", "set cache = true"],
    );

    let drive = rustix::fs::statvfs(fuse.backing.path()).unwrap();
    require!(drive.f_bavail * drive.f_frsize >= 8 << 30, "it needs 8 GiB of free space");
    let daemon = fuse.serve(gpuferry_client::Engine::Threads);
    if gpuferry_os::disk::traffic(fs::metadata(fuse.backing.path()).unwrap().dev()).is_some() {
        eventually("the drive is idle", || report(&daemon).contains("while a local drive is idle"));
    }
}
