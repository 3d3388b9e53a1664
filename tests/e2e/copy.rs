//! `gpuferry cp`.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink},
    process::{Command, Stdio},
};

use gpuferry_client::Engine;

use crate::support::{
    daemon::Daemon,
    rig::{Memory, Rig},
    terminal::Terminal,
    *,
};

fn assert_verified_copy(daemon: &Daemon, flags: &str, route: &str, len: u64) {
    let done = daemon.command(&format!("cp a b --verify --json {flags}")).json();
    assert_eq!((&done["bytes"], &done["route"]), (&len.into(), &route.into()));
    assert!(
        done["seconds"].as_f64().unwrap() > 0.0 && done["engine"].is_string() && done["reason"].is_string()
    );
    Command::new("cmp").args([daemon.path("a"), daemon.path("b")]).succeeds();
    // gVisor does not report the peak.
    if (route == "host" || cuda::on_double()) && !crate::sandbox::is_gvisor() {
        let peak_kib = resident_kib(daemon.child.id(), "VmHWM");
        assert!(peak_kib < 512 << 10, "the daemon held {peak_kib} KiB");
    }
}

#[test]
fn five_gibibytes_copy_exactly_in_bounded_memory() {
    let (daemon, len) = (Daemon::start(), (5 << 30) + 12345);
    let space = rustix::fs::statvfs(&daemon.directory).unwrap();
    require!(space.f_bavail * space.f_frsize > 8 << 30, "it needs 8 GiB of free space");
    // Mostly holes, with different bytes across every boundary between pieces.
    let file = File::create(daemon.path("a")).unwrap();
    for offset in (4 << 20..len).step_by(4 * MIB).chain([5000, len - 5000]) {
        file.write_all_at(&random(offset, 10_000), offset - 5000).unwrap();
    }
    assert_verified_copy(&daemon, "--device host", "host", len);
}

#[test]
fn an_odd_file_copies_exactly_through_a_gpu() {
    for rig in [Memory::Staged, Memory::Gds]
        .into_iter()
        .filter_map(|memory| Rig::new(memory, Engine::Unspecified, |_| {}))
    {
        rig.daemon.put("a", &random(1, 300 * MIB + 4099));
        assert_verified_copy(
            &rig.daemon,
            &format!("--device 0 --route {}", rig.route()),
            rig.route().name(),
            (300 << 20) + 4099,
        );
    }
}

#[test]
fn a_file_goes_into_a_directory_with_its_permissions() {
    let daemon = Daemon::start();
    fs::create_dir_all(daemon.path("d/e")).unwrap();
    daemon.put("d/e/empty", b"");
    daemon.put("a:b", b"colon");
    fs::set_permissions(daemon.path("a:b"), Permissions::from_mode(0o700)).unwrap();
    assert_mentions(
        &String::from_utf8(daemon.command("cp a:b d").succeeds().stdout).unwrap(),
        &["1 file", "route host"],
    );
    daemon.command("cp data:d/e/empty data: --verify --priority bulk").succeeds();
    assert_eq!((daemon.get("d/a:b"), daemon.get("empty")), (b"colon".into(), Vec::new()));
    assert_eq!(fs::metadata(daemon.path("d/a:b")).unwrap().mode() & 0o777, 0o700);
}

#[test]
fn mistakes_change_nothing() {
    let daemon = Daemon::start();
    daemon.put("a", b"precious");
    fs::hard_link(daemon.path("a"), daemon.path("hard")).unwrap();
    symlink("a", daemon.path("soft")).unwrap();
    for same in ["a", "data:a", "hard", "soft", "."] {
        daemon.command(&format!("cp a {same}")).fails(1, &["same file"]);
    }
    daemon.command("cp missing a").fails(1, &["missing", "No such file"]);
    daemon.command("cp a nvme9:b").fails(1, &["unknown folder 'nvme9'"]);
    daemon.command("cp a new/").fails(1, &["new/"]);
    daemon.command("cp . b").fails(1, &["-r"]);
    daemon.command("cp -r . inner").fails(1, &["into itself"]);
    daemon.command("cp -r data:.. b").fails(1, &["outside its folder"]);
    daemon.command("cp /proc/version a").fails(1, &["holds more than its size"]);
    daemon.command("cp a b --device host --route gds").fails(1, &["for GPU memory"]);
    daemon.command("cp a b --device gpu").fails(2, &["expected host"]);
    assert_eq!(
        (names_in(&daemon.directory), daemon.get("a")),
        (["a", "hard", "soft"].map(String::from).into(), b"precious".into())
    );
}

#[test]
fn a_read_only_folder_gets_no_link_and_no_directory() {
    let folder = scratch();
    fs::write(folder.path().join("f"), "precious").unwrap();
    let daemon = Daemon::configured(&format!("[folders.kept]\npath = {:?}\nread_only = true", folder.path()));
    fs::create_dir(daemon.path("tree")).and_then(|()| symlink("nowhere", daemon.path("link"))).unwrap();
    for operands in ["link kept:f", "tree kept:"] {
        daemon.command(&format!("cp -r {operands}")).fails(1, &["read-only"]);
    }
    assert_eq!(
        (names_in(folder.path()), fs::read(folder.path().join("f")).unwrap()),
        (vec!["f".into()], b"precious".into())
    );
}

#[test]
fn a_file_that_is_both_a_source_and_a_target_is_used_in_the_order_of_the_operands() {
    let (daemon, old) = (Daemon::start(), random(1, 9 * MIB));
    ["dst/sub", "new/sub"].iter().for_each(|it| fs::create_dir_all(daemon.path(it)).unwrap());
    // The other large files wait for this one.
    daemon.put("first", &random(2, 9 * MIB));
    daemon.put("dst/sub/f", &old);
    daemon.put("new/sub/f", b"new");
    daemon.command("cp -r --limit 40M first dst/sub/f new/sub dst").succeeds();
    assert_same(&daemon.get("dst/f"), &old);
    assert_eq!(daemon.get("dst/sub/f"), b"new");

    ["new/sub/f", "new/sub/g"].iter().for_each(|name| _ = daemon.put(name, &old[MIB..]));
    daemon.command("cp -r --limit 40M new/sub dst/sub/f dst/sub/g dst").succeeds();
    ["dst/f", "dst/g"].iter().for_each(|name| assert_same(&daemon.get(name), &old[MIB..]));
}

#[test]
fn many_files_are_copied_with_few_descriptors() {
    let (folder, bytes) = (scratch(), random(1, 300 << 10));
    fs::create_dir(folder.path().join("a")).unwrap();
    (0..200).for_each(|it| {
        fs::write(folder.path().join(format!("a/{it}")), &bytes[..bytes.len() >> (it % 2)]).unwrap()
    });
    require!(no_system_daemon(), "a daemon is running under /run/gpuferry");
    for (limit, flag) in [(1024, "--verify"), (256, "")] {
        let script = format!("ulimit -n {limit}; $0 cp -r {flag} a {limit} && diff -r a {limit}");
        let mut shell = Command::new("sh");
        shell
            .args(["-c", &script])
            .arg(program())
            .env_remove("GPUFERRY_SOCKET")
            .current_dir(&folder)
            .succeeds();
    }
}

#[test]
fn a_tree_copies_with_links_and_reports_what_it_cannot() {
    let daemon = Daemon::start();
    fs::create_dir_all(daemon.path("t/sub/empty")).unwrap();
    for index in 0..60 {
        daemon.put(&format!("t/sub/{index}"), &random(index, (index * index * index * 50) as usize));
    }
    symlink("sub/7", daemon.path("t/link")).unwrap();
    symlink("nowhere", daemon.path("t/dangling")).unwrap();
    let assert_equal = |copy: &str| {
        Command::new("diff")
            .args(["-r", "--no-dereference"])
            .args([daemon.path("t"), daemon.path(copy)])
            .succeeds()
    };
    assert_eq!(daemon.command("cp -r data:t data:u --verify --json").json()["files"], 60);
    assert_equal("u");
    daemon.command("cp -r t/. u").succeeds();
    assert_equal("u");

    fs::create_dir_all(daemon.path("u/t/sub/3")).unwrap();
    daemon.command("cp -r t u").fails(1, &["onto the directory u/t/sub/3", "1 entry was not copied"]);
    fs::remove_dir(daemon.path("u/t/sub/3")).unwrap();
    assert_eq!(daemon.command("cp -ru t u --json").json()["files"], 1);
    assert_equal("u/t");
}

#[test]
fn a_hugging_face_snapshot_warns_of_its_links_and_is_staged_with_dereference() {
    let (daemon, bytes) = (Daemon::start(), random(1, 9 * MIB));
    ["hub/blobs", "hub/snapshots/main"].iter().for_each(|it| fs::create_dir_all(daemon.path(it)).unwrap());
    daemon.put("hub/blobs/1f", &bytes);
    symlink("../../blobs/1f", daemon.path("hub/snapshots/main/model")).unwrap();
    let warnings = |arguments| String::from_utf8(daemon.command(arguments).succeeds().stderr).unwrap();
    assert_mentions(
        &warnings("cp -r hub/snapshots/main links"),
        &["1 dangling link", "links/model", "remove the copy and add -L"],
    );
    assert_eq!(warnings("cp -r hub whole") + &warnings("cp -rL data:hub/snapshots/main data:staged"), "");
    assert!(!daemon.path("staged/model").is_symlink());
    assert_same(&daemon.get("staged/model"), &bytes);
}

#[test]
fn twenty_shards_that_were_killed_halfway_are_resumed_by_update() {
    let daemon = Daemon::start();
    fs::create_dir(daemon.path("model")).unwrap();
    let shard = |index: u64| random(index, 20 * MIB + index as usize);
    (0..20).for_each(|index| _ = daemon.put(&format!("model/{index}"), &shard(index)));
    let finished = || match daemon.path("copy").exists() {
        true => Vec::from_iter(names_in(&daemon.path("copy")).into_iter().filter(|it| !it.starts_with('.'))),
        false => Vec::new(),
    };
    let (client, mut first) =
        (daemon.client(), daemon.command("cp -rT model copy --limit 100M").spawn().unwrap());
    eventually("half of the shards are there", || finished().len() >= 10);
    first.kill().and_then(|()| first.wait()).unwrap();
    eventually("the daemon has cleaned up", || {
        client.stats().unwrap().clients == 1 && names_in(&daemon.path("copy")) == finished()
    });

    let kept = finished();
    let written = || client.stats().unwrap().drives[0].bytes_written;
    assert!(
        kept.len() < 20 && written() < (kept.len() as u64 + 5) * 20 * MIB as u64,
        "{} bytes for {kept:?}",
        written()
    );
    let inodes =
        || Vec::from_iter(kept.iter().map(|it| fs::metadata(daemon.path("copy").join(it)).unwrap().ino()));
    let (inodes_before, written_before) = (inodes(), written());
    let second = daemon.command("cp -rT --update model copy --json").json();
    let missing: u64 =
        (0..20).filter(|it| !kept.contains(&it.to_string())).map(|it| 20 * MIB as u64 + it).sum();
    assert_eq!((&second["files"], &second["skipped"]), (&(20 - kept.len()).into(), &kept.len().into()));
    assert_eq!((written() - written_before, inodes()), (missing, inodes_before));
    (0..20).for_each(|index| assert_same(&daemon.get(&format!("copy/{index}")), &shard(index)));
}

#[test]
fn a_limited_copy_has_one_bar_for_the_whole_tree() {
    let daemon = Daemon::start();
    fs::create_dir(daemon.path("t")).unwrap();
    (0..30).for_each(|index| {
        _ = daemon.put(&format!("t/{index}"), &random(index, if index == 0 { 3 * MIB } else { 100 << 10 }))
    });
    let (started, terminal) =
        (std::time::Instant::now(), Terminal::run(&daemon.command("cp -r t u --limit 2M"), 80));
    terminal.line_with(&["/30 files", "/5.83 MiB", "s left"]);
    terminal.line_with(&["copied 30 files"]);
    assert!(started.elapsed().as_secs_f64() > 2.8 && !terminal.screen().contains("left"));
    terminal.finish();
}

#[test]
fn a_small_file_that_has_changed_since_it_was_found_is_copied_as_it_is_now() {
    let daemon = Daemon::start();
    ["t", "u"].iter().for_each(|name| fs::create_dir(daemon.path(name)).unwrap());
    (0..4).for_each(|index| _ = daemon.put(&format!("t/{index}"), &[1; 64 << 10]));
    let mut copy = daemon.command("cp t/0 t/1 t/2 t/3 u --limit 64K").stdout(Stdio::null()).spawn().unwrap();
    // Each file is read a second after the one before it.
    eventually("the first file is there", || daemon.path("u/0").exists());
    let changed = [(2, vec![2; 100]), (3, vec![3; 65 << 10])];
    changed.iter().for_each(|(index, bytes)| _ = daemon.put(&format!("t/{index}"), bytes));
    assert!(copy.wait().unwrap().success());
    changed.iter().for_each(|(index, bytes)| assert_same(&daemon.get(&format!("u/{index}")), bytes));
}

/// Starts a copy that is slow enough to interfere with, and returns once its first piece is written.
fn start_slow_copy(flags: &str) -> (Daemon, std::process::Child, File) {
    let daemon = Daemon::with(|serve| _ = serve.env("CUDA_DOUBLE_COPY_US", "10000"));
    daemon.put("a", &vec![1; 128 * MIB]);
    daemon.put("b", b"old");
    let copy = daemon.command(&format!("cp a b --device 0 {flags}")).stderr(Stdio::piped()).spawn().unwrap();
    eventually("the temporary appears", || names_in(&daemon.directory).len() == 3);
    let temporary =
        File::options().read(true).write(true).open(daemon.path(&names_in(&daemon.directory)[0])).unwrap();
    eventually("the copy starts", || rustix::fs::seek(&temporary, rustix::fs::SeekFrom::Data(0)) == Ok(0));
    (daemon, copy, temporary)
}

#[test]
fn verify_catches_a_wrong_byte_and_keeps_the_old_file() {
    require!(cuda::on_double(), cuda::NOT_DOUBLE);
    let (daemon, copy, temporary) = start_slow_copy("--verify --route staged");
    temporary.write_all_at(&[2], 77).unwrap();
    let output = copy.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert_mentions(&String::from_utf8_lossy(&output.stderr), &["did not verify", "offset 77"]);
    assert_eq!((names_in(&daemon.directory).len(), daemon.get("b")), (2, b"old".into()));
}

#[test]
fn a_killed_copy_leaves_the_old_file_and_no_import() {
    require!(cuda::on_double(), cuda::NOT_DOUBLE);
    let (daemon, mut copy, _) = start_slow_copy("--route staged");
    copy.kill().unwrap();
    copy.wait().unwrap();
    eventually("the temporary goes", || names_in(&daemon.directory).len() == 2);
    eventually("the imports are closed", || {
        daemon.cuda_count("import-closed") == daemon.cuda_count("imported")
    });
    assert_eq!(daemon.get("b"), b"old");
}
