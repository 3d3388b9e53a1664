//! Checks what the last power cut left, and then writes until the next. Each writer counts generations,
//! and tells the host of each one that the daemon has acknowledged.

use std::{collections::HashMap, env, fs, io::Read, sync::Barrier, thread};

use gpuferry_client::{Buffer, Device, Open, Options, Transfer, WriteMode, blocking::Client};
use rand::{RngCore, SeedableRng, rngs::SmallRng};

use crate::{eventually, sh};

/// On a drive that nobody flushes.
const UNFLUSHED: &str = "/dev/disk/by-id/virtio-spare0";
const RECORD: usize = 70_001;

#[derive(Debug, Clone, Copy)]
enum Writer {
    /// One file, in one atomic transfer.
    Replace,
    /// One file, in pieces through an atomic handle.
    Commit,
    /// A new atomic file each time.
    Create,
    /// A synced record at the end of one file.
    Append,
}

/// It starts with its generation, and its length varies.
fn content(generation: u64, most: usize) -> Vec<u8> {
    let mut random = SmallRng::seed_from_u64(generation);
    let mut bytes = vec![0; most - random.next_u32() as usize % (most / 2)];
    random.fill_bytes(&mut bytes);
    bytes[..8].copy_from_slice(&generation.to_le_bytes());
    bytes
}

impl Writer {
    fn path(self, generation: u64) -> String {
        match self {
            Self::Replace => "/mnt/nvme0/replaced".into(),
            Self::Commit => "/mnt/nvme1/committed".into(),
            Self::Create => format!("/mnt/nvme0/created-{generation}"),
            Self::Append => "/mnt/nvme1/appended".into(),
        }
    }

    fn content(self, generation: u64) -> Vec<u8> {
        match self {
            Self::Replace | Self::Commit => content(generation, 3 << 20),
            Self::Create => content(generation, RECORD),
            Self::Append => content(generation, 2 * RECORD)[..RECORD].into(),
        }
    }

    /// Returns the newest generation that is there.
    fn check(self, acknowledged: u64) -> u64 {
        let read = |generation| fs::read(self.path(generation)).ok();
        let found = match self {
            Self::Replace | Self::Commit => read(0).map_or(0, |bytes| {
                let generation = u64::from_le_bytes(bytes[..8].try_into().unwrap());
                assert!(bytes == self.content(generation), "{self:?}: the file is neither old nor new");
                generation
            }),
            Self::Create => (1..)
                .map_while(|generation| Some((generation, read(generation)?)))
                .inspect(|(generation, bytes)| {
                    assert!(*bytes == self.content(*generation), "file {generation} is torn")
                })
                .count() as u64,
            Self::Append => {
                let bytes = read(0).unwrap_or_default();
                bytes
                    .chunks(RECORD)
                    .zip(1..)
                    .take_while(|(record, generation)| **record == self.content(*generation))
                    .count() as u64
            }
        };
        assert!(found >= acknowledged, "{self:?}: {acknowledged} was acknowledged, and {found} is there");
        found
    }

    fn write(self, client: &Client, buffer: &Buffer, generation: u64) -> gpuferry_client::Result<()> {
        let (path, bytes) = (self.path(generation), self.content(generation));
        buffer.copy_from(0, &bytes)?;
        let whole = |at, mode| Transfer::write(&path).segment(at, buffer.slice(0, bytes.len())).mode(mode);
        match self {
            Self::Replace | Self::Create => client.run(whole(0, WriteMode::Atomic)).map(drop),
            Self::Append => client.run(whole((generation - 1) * RECORD as u64, WriteMode::Sync)).map(drop),
            Self::Commit => {
                let file =
                    client.open(Open::write(&path, WriteMode::Atomic).expected_size(bytes.len() as u64))?;
                for at in (0..bytes.len()).step_by(500_000) {
                    client.run(
                        Transfer::write(&file)
                            .segment(at as u64, buffer.slice(at, 500_000.min(bytes.len() - at))),
                    )?;
                }
                client.commit(file)
            }
        }
    }
}

/// Starts a daemon with a cache, checks the blocks that are there, and then keeps it filling and evicting.
fn keep_filling_a_cache(was_cut: bool) {
    let settings = "folders.far = { path = '/mnt/nvme1/far', cache = true }
        cache = { directories = ['/mnt/nvme0/cache'], max_bytes = '12M' }";
    fs::write("/run/cache.toml", settings).unwrap();
    fs::create_dir_all("/mnt/nvme1/far").unwrap();
    let files =
        Vec::from_iter((0..8).map(|number| (format!("/mnt/nvme1/far/{number}"), content(number, 5 << 20))));
    for (path, bytes) in files.iter().filter(|_| !was_cut) {
        fs::write(path, bytes).unwrap();
    }
    sh("sync -f /mnt/nvme1; systemd-run gpuferry serve --config /run/cache.toml --socket /run/cache.sock");
    eventually("the daemon listens", || fs::exists("/run/cache.sock").unwrap());
    let client = Client::connect_with(Options::at("/run/cache.sock")).unwrap();
    // The gds route checks no checksum, so a torn block must not even have a name.
    let listed = client.list_cache(true).unwrap();
    assert_eq!((listed.bad_blocks, listed.files.is_empty()), (0, !was_cut));
    let read = move |(path, bytes): &(String, Vec<u8>)| {
        let mut found = vec![0; bytes.len()];
        client.read_into(path, 0, &mut found).unwrap();
        assert!(found == *bytes, "{path} was read wrongly");
    };
    files.iter().for_each(&read);
    thread::spawn(move || files.iter().cycle().for_each(read));
}

#[test]
fn what_was_acknowledged_is_there_and_no_file_is_torn() {
    assert_eq!(sh("systemctl is-active gpuferry@0 gpuferry@1"), "active\nactive");
    let list = env::var("ACKNOWLEDGED").unwrap_or_default();
    let pairs = list.split(',').filter_map(|pair| pair.split_once(':'));
    let acknowledged: HashMap<_, u64> = pairs.map(|(name, number)| (name, number.parse().unwrap())).collect();
    let writers = [Writer::Replace, Writer::Commit, Writer::Create, Writer::Append];
    let last = |writer: Writer| if list.is_empty() { 0 } else { acknowledged[&*format!("{writer:?}")] };
    let found = writers.map(|writer| writer.check(last(writer)));
    let abandoned = sh("find /mnt/nvme? -maxdepth 1 -type f -name '.*'");

    keep_filling_a_cache(!list.is_empty());

    let mut mark = [0; 9];
    fs::File::open(UNFLUSHED).unwrap().read_exact(&mut mark).unwrap();
    if !list.is_empty() && mark != *b"unflushed" {
        println!("the unflushed write was lost");
    }
    // Closing a block device flushes nothing.
    sh(&format!("printf unflushed | dd of={UNFLUSHED} bs=4096 conv=sync oflag=direct"));

    let (client, under_way) = (Client::connect().unwrap(), Barrier::new(writers.len() + 1));
    thread::scope(|scope| {
        for (writer, found) in writers.into_iter().zip(found) {
            let (client, under_way) = (&client, &under_way);
            scope.spawn(move || {
                let buffer = Buffer::new(Device::Host, 3 << 20).unwrap();
                for generation in found + 1.. {
                    writer.write(client, &buffer, generation).unwrap();
                    println!("acknowledged {writer:?}:{generation};");
                    if generation == found + 1 {
                        under_way.wait();
                    }
                }
            });
        }
        under_way.wait();
        assert!(abandoned.lines().all(|path| !fs::exists(path).unwrap()), "not swept: {abandoned}");
        println!("every writer is under way");
    });
}
