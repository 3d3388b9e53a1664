//! Folders, ordinary paths and descriptors.

use std::{
    ffi::OsStr,
    fs::{self, File},
    os::unix::{ffi::OsStrExt, fs::symlink},
};

use gpuferry_client::{Buffer, Device, FileRef, Transfer, WriteMode, blocking::Client};

use crate::support::{daemon::Daemon, *};

fn read_text(client: &Client, file: impl Into<FileRef>, len: usize) -> gpuferry_client::Result<String> {
    let mut bytes = vec![0; len];
    client.read_into(file, 0, &mut bytes).map(|_| String::from_utf8(bytes).unwrap())
}

#[test]
fn links_that_stay_inside_work_as_in_a_model_cache() {
    let daemon = Daemon::start();
    fs::create_dir_all(daemon.path("model/snapshots/main")).unwrap();
    fs::create_dir(daemon.path("model/blobs")).unwrap();
    daemon.put("model/blobs/0a1b", b"weights");
    symlink("../../blobs/0a1b", daemon.path("model/snapshots/main/model.safetensors")).unwrap();
    assert_eq!(
        read_text(&daemon.client(), "data:model/snapshots/main/model.safetensors", 7).unwrap(),
        "weights"
    );
}

#[test]
fn a_named_path_stays_beneath_its_folder() {
    let (daemon, outside) = (Daemon::start(), scratch());
    let (client, secret) = (daemon.client(), outside.path().join("secret"));
    fs::write(&secret, "secret").unwrap();
    let climbing = format!("../{}/secret", outside.path().file_name().unwrap().display());
    symlink(&secret, daemon.path("absolute")).unwrap();
    symlink(&climbing, daemon.path("relative")).unwrap();
    symlink(outside.path(), daemon.path("directory")).unwrap();
    for path in
        [&climbing, secret.to_str().unwrap(), "absolute", "relative", "directory/secret", "directory/new"]
    {
        let file = FileRef::in_folder("data", path);
        assert_fails(read_text(&client, &file, 6), libc::EACCES, &["outside its folder"]);
        for mode in [WriteMode::InPlace, WriteMode::Atomic] {
            let write = Transfer::write(&file).segment(0, &Buffer::from(vec![0; 6])).mode(mode);
            assert_fails(client.run(write), libc::EACCES, &["outside its folder"]);
        }
    }
    assert_eq!(names_in(outside.path()), ["secret"]);
    // By an ordinary path the client opens it itself, as it may.
    assert_eq!(read_text(&client, daemon.path("absolute"), 6).unwrap(), "secret");
}

#[test]
fn paths_match_folders_by_identity_and_others_are_passed() {
    let (daemon, outside) = (Daemon::start(), scratch());
    let client = daemon.client();
    let mut watch = client.watch().unwrap();
    daemon.put("f", b"in");
    symlink(&daemon.directory, outside.path().join("alias")).unwrap();
    fs::write(outside.path().join("g"), "out").unwrap();

    assert_eq!(read_text(&client, outside.path().join("alias/f"), 2).unwrap(), "in");
    let event = watch.next().unwrap().unwrap();
    assert_eq!((event.folder.as_str(), &event.path[..]), ("data", &b"f"[..]));
    assert_eq!(read_text(&client, outside.path().join("g"), 3).unwrap(), "out");
    assert_eq!(watch.next().unwrap().unwrap().folder, "");
}

#[test]
fn an_operator_can_turn_passed_files_off() {
    let (daemon, outside) = (Daemon::configured("accept_descriptors = false"), scratch());
    fs::write(outside.path().join("c.toml"), "text").unwrap();
    let client = daemon.client();
    assert_fails(
        client.write_from(outside.path().join("f"), 0, b"x"),
        libc::EACCES,
        &["none of the daemon's folders"],
    );
    assert_eq!(names_in(outside.path()), ["c.toml"]);
    let open = FileRef::descriptor(File::open(outside.path().join("c.toml")).unwrap()).unwrap();
    assert_fails(read_text(&client, open, 1), libc::EACCES, &["only files in its folders"]);
    client.write_from(daemon.path("f"), 0, b"x").unwrap();
}

#[test]
fn a_descriptor_is_used_only_with_its_own_access() {
    let daemon = Daemon::start();
    let client = daemon.client();
    daemon.put("f", b"abc");
    let open = |write: bool| {
        FileRef::descriptor(File::options().read(!write).write(write).open(daemon.path("f")).unwrap())
            .unwrap()
    };
    assert_fails(client.write_from(open(false), 0, b"x"), libc::EBADF, &["access"]);
    assert_fails(read_text(&client, open(true), 1), libc::EBADF, &["access"]);
    assert_fails(
        client.run(Transfer::write(open(true)).mode(WriteMode::Atomic)),
        libc::EINVAL,
        &["needs a path"],
    );
    client.write_from(open(true), 1, b"x").unwrap();
    assert_eq!(read_text(&client, open(false), 3).unwrap(), "axc");
}

#[test]
fn a_path_is_opened_afresh_for_each_transfer() {
    let daemon = Daemon::start();
    let client = daemon.client();
    for text in ["one", "two"] {
        daemon.put("next", text.as_bytes());
        fs::rename(daemon.path("next"), daemon.path("f")).unwrap();
        assert_eq!(read_text(&client, "data:f", 3).unwrap(), text);
    }
}

#[test]
fn bad_files_get_clear_errors_and_the_daemon_goes_on() {
    let (daemon, outside) = (Daemon::start(), scratch());
    let client = daemon.client();
    for directory in [&daemon.directory, outside.path()] {
        rustix::fs::mkfifoat(rustix::fs::CWD, directory.join("fifo"), rustix::fs::Mode::RWXU).unwrap();
        assert_fails(
            read_text(&client, directory.join("missing"), 1),
            libc::ENOENT,
            &["missing", "No such file"],
        );
        assert_fails(read_text(&client, directory, 1), libc::EISDIR, &["directory"]);
        assert_fails(read_text(&client, directory.join("fifo"), 1), libc::EINVAL, &["not a regular file"]);
        for mode in [WriteMode::InPlace, WriteMode::Atomic] {
            let write = |name| client.run(Transfer::write(directory.join(name)).mode(mode));
            assert_fails(write("fifo"), libc::EINVAL, &["not a regular file"]);
            assert_fails(write("no/such"), libc::ENOENT, &["no/such"]);
            assert_fails(write("."), libc::EISDIR, &["directory"]);
            assert!(write("new/").is_err() && write("nul\0").is_err());
        }
        assert_eq!(names_in(directory), ["fifo"]);
    }
    assert_fails(read_text(&client, "nvme9:f", 1), libc::ENOENT, &["unknown folder 'nvme9'", "serves data"]);
    assert_fails(
        read_text(&client, FileRef::in_folder("nvme9", "f"), 1),
        libc::ENOENT,
        &["unknown folder 'nvme9'", "serves data"],
    );
    let buffer = Buffer::new(Device::Host, 100).unwrap();
    let file = daemon.put("f", b"still here");
    assert_fails(
        client.run(Transfer::read(&file).segment(0, buffer.slice(90, 11))),
        libc::EINVAL,
        &["11 bytes at offset 90", "100 bytes"],
    );
    assert_fails(client.run(Transfer::read(&file).segment(u64::MAX, &buffer)), libc::EFBIG, &["offset"]);
    assert_eq!(read_text(&client, file, 10).unwrap(), "still here");
}

#[test]
fn any_name_works_and_stays_text_in_messages() {
    let daemon = Daemon::with(|serve| _ = serve.env("GPUFERRY_LOG", "gpuferry=debug"));
    let client = daemon.client();
    let path = daemon.directory.join(OsStr::from_bytes(b"a:b \xff\n\x1b[2J"));
    assert_fails(read_text(&client, &path, 1), libc::ENOENT, &[r"a:b \xff\n\u{1b}[2J"]);
    client.write_from(&path, 0, b"x").unwrap();
    assert_eq!(fs::read(&path).unwrap(), b"x");
    assert_mentions(&daemon.log(), &[r"a:b \xff\n\u{1b}[2J"]);
}
