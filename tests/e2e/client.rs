//! The Rust client's own behaviour.

use std::time::{Duration, Instant};

use futures::FutureExt;
use gpuferry_client::{Buffer, Client, Device, Open, Options, Priority, Route, Transfer};
use gpuferry_proto::{Cancel, command::Kind};
use rustix::process::Signal;

use crate::support::{daemon::Daemon, *};

#[tokio::test]
async fn async_transfers_beyond_the_credits_all_end() {
    let (daemon, outside) = (Daemon::start(), scratch());
    let client = Client::connect_with(daemon.options()).await.unwrap();
    let bytes = random(1, 20_000 * 64);
    let in_folder = daemon.put("f", &bytes);
    std::fs::write(outside.path().join("f"), &bytes).unwrap();
    let handle = client.open(Open::read(&in_folder)).await.unwrap();
    let files: [gpuferry_client::FileRef; 3] =
        [(&handle).into(), in_folder.into(), outside.path().join("f").into()];
    for (file, count) in files.iter().zip([20_000, 3000, 3000]) {
        let buffer = Buffer::new(Device::Host, count * 64).unwrap();
        let submit = |index| {
            client.submit(
                Transfer::read(file)
                    .segment(index as u64 * 64, buffer.slice(index * 64, 64))
                    .priority(Priority::Bulk),
            )
        };
        futures::future::try_join_all((0..count).map(submit)).await.unwrap();
        assert_same(&buffer.bytes().unwrap(), &bytes[..count * 64]);
    }
}

#[test]
fn more_segments_than_one_transfer_holds_are_split() {
    let daemon = Daemon::start();
    let (client, bytes) = (daemon.client(), random(1, 300_000));
    let buffer = Buffer::new(Device::Host, bytes.len()).unwrap();
    let reversed = (0..bytes.len()).map(|index| (index as u64, buffer.slice(bytes.len() - 1 - index, 1)));
    assert_eq!(
        client.run(Transfer::read(daemon.put("f", &bytes)).segments(reversed)).unwrap().bytes,
        300_000
    );
    assert!(buffer.bytes().unwrap().iter().rev().eq(&bytes));
}

#[test]
fn a_buffer_larger_than_one_registration_works() {
    let daemon = Daemon::start();
    let (client, bytes) = (daemon.client(), random(1, 8 * MIB));
    let (buffer, at) = (Buffer::new(Device::Host, 1032 * MIB).unwrap(), 1021 * MIB);
    let done =
        client.run(Transfer::read(daemon.put("f", &bytes)).segment(0, buffer.slice(at, 8 * MIB))).unwrap();
    assert_eq!(done.bytes_bounced, 0);
    assert_same(&buffer.bytes().unwrap()[at..][..8 * MIB], &bytes);
}

#[test]
fn borrows_and_transfers_exclude_each_other() {
    let daemon = Daemon::start();
    let (client, file) = (daemon.client(), daemon.put("f", b"abc"));
    let buffer = Buffer::new(Device::Host, 3).unwrap();
    let borrowed = buffer.bytes().unwrap();
    assert_fails(client.run(Transfer::read(&file).segment(0, &buffer)), libc::EBUSY, &["borrowed"]);
    drop(borrowed);

    daemon.signal(rustix::process::Signal::STOP);
    let pending = client.submit(Transfer::read(&file).segment(0, &buffer));
    let while_pending = buffer.bytes().map(drop);
    daemon.signal(rustix::process::Signal::CONT);
    assert_fails(while_pending, libc::EBUSY, &["a transfer is using"]);
    pending.wait().unwrap();
    assert_eq!(&buffer.bytes().unwrap()[..], b"abc");
}

#[test]
fn a_dropped_write_still_lands_and_a_dropped_buffer_is_let_go() {
    let daemon = Daemon::start();
    let (client, bytes) = (daemon.client(), random(1, 20 * MIB));
    let is_mapped = || {
        std::fs::read_to_string(format!("/proc/{}/maps", daemon.child.id()))
            .unwrap()
            .contains("memfd:gpuferry")
    };
    let buffer = Buffer::new(Device::Host, MIB).unwrap();
    client.run(Transfer::write("data:f").segment(0, &buffer)).unwrap();
    assert!(is_mapped());
    drop(buffer);
    eventually("the daemon unmaps the buffer", || !is_mapped());

    drop(client.submit(Transfer::write("data:f").segment(0, &Buffer::from(bytes.clone()))));
    drop(client);
    assert_same(&daemon.get("f"), &bytes);
    assert!(!is_mapped());
}

#[test]
fn a_handle_is_refused_on_another_client() {
    let daemon = Daemon::start();
    let handle = daemon.client().open(Open::read(daemon.put("f", b"abc"))).unwrap();
    assert_fails(daemon.client().run(Transfer::read(&handle)), libc::EBADF, &["another client"]);
}

#[test]
fn strict_mode_and_named_routes_refuse_to_fall_back() {
    let daemon = Daemon::start();
    let mut options = daemon.options();
    options.strict = true;
    let client = gpuferry_client::blocking::Client::connect_with(options).unwrap();
    let (file, buffer) = (daemon.put("f", &random(1, MIB)), Buffer::new(Device::Host, MIB + 1).unwrap());
    assert_fails(
        client.read_into(&file, 0, &mut [0; 10]),
        libc::EOPNOTSUPP,
        &["strict", "staged by the client"],
    );
    assert_fails(
        client.run(Transfer::read(&file).segment(0, buffer.slice(1, MIB))),
        libc::EOPNOTSUPP,
        &["strict"],
    );
    assert_same(&contents(&buffer), &vec![0; MIB + 1]);
    assert_fails(
        client.run(Transfer::read(&file).segment(0, &buffer).route(Route::Gds)),
        libc::EINVAL,
        &["for GPU memory"],
    );
}

#[test]
fn a_private_daemon_lives_as_long_as_its_client() {
    require!(no_system_daemon(), "a daemon is running under /run/gpuferry");
    let (mut options, directory) = (Options::default(), scratch());
    (options.socket, options.strict, options.daemon_command) = (None, false, vec![program().into()]);
    let client = gpuferry_client::blocking::Client::connect_with(options.clone()).unwrap();
    let process = std::path::PathBuf::from(format!("/proc/{}", client.as_async().daemon().pid));
    client.write_from(directory.path().join("f"), 0, b"abc").unwrap();
    assert!(client.as_async().is_private() && process.exists());
    drop(client);
    assert!(!process.exists());

    options.daemon_command = vec![directory.path().join("missing").into()];
    assert_fails(
        gpuferry_client::blocking::Client::connect_with(options),
        libc::ENOENT,
        &["private daemon", "GPUFERRY_BIN"],
    );
}

#[test]
fn an_unread_watch_costs_only_its_own_events() {
    let daemon = Daemon::start();
    let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, 1).unwrap());
    let (watch, file) = (client.watch().unwrap(), client.open(Open::read(daemon.put("f", b""))).unwrap());
    for _ in 0..40_000 {
        client.run(Transfer::read(&file).segment(0, buffer.slice(0, 0))).unwrap();
    }
    assert!(watch.map(Result::unwrap).any(|event| event.missed > 0));
}

#[test]
fn a_forked_child_that_waits_for_its_parents_transfer_gets_an_error() {
    child::alone(&[], || {
        let daemon = Daemon::start();
        let (client, file) = (daemon.client(), daemon.put("f", b"abc"));
        let buffer = Buffer::new(Device::Host, 3).unwrap();
        daemon.signal(Signal::STOP);
        let mut pending = client.submit(Transfer::read(file).segment(0, &buffer));
        let mut status = -1;
        // SAFETY: the child only polls the transfer, and exits without running any destructor.
        unsafe {
            match libc::fork() {
                0 if pending.reusable().now_or_never().is_none() => libc::_exit(1),
                0 => libc::_exit((&mut pending).now_or_never().map_or(0, |it| it.unwrap_err().errno())),
                child => libc::waitpid(child, &mut status, 0),
            };
        }
        daemon.signal(Signal::CONT);
        assert_eq!(libc::WEXITSTATUS(status), libc::ENOTCONN);
        assert_eq!(pending.wait().unwrap().bytes, 3);
    });
}

#[tokio::test]
async fn an_idle_drive_frees_its_bounce_pool_although_its_thread_is_woken() {
    let daemon = Daemon::start();
    let (client, buffer) = (daemon.client(), Buffer::new(Device::Host, 5000).unwrap());
    client.run(Transfer::read(daemon.put("f", &random(1, 8192))).segment(1, &buffer)).unwrap();
    let has_pool = || client.stats().unwrap().drives.iter().flat_map(|it| &it.pools).any(|it| it.bytes > 0);
    assert!(has_pool());
    let (mut raw, started) = (raw::Raw::attach(&daemon.socket).await, Instant::now());
    let mut id = 0;
    while has_pool() {
        assert!(started.elapsed() < Duration::from_secs(60), "the pool was never freed");
        // The transfer names no buffer of this stream, so it reaches no drive. The cancel wakes every drive.
        id = raw.send([Kind::Transfer(raw::read("f", 0, 1)), Kind::Cancel(Cancel { transfer: id + 1 })]);
        assert_eq!(raw.endings(1).await[0].1.as_ref().unwrap().errno, libc::EBADF);
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}
