//! `gpuferry cp` against GNU cp, on seeded random trees and command lines.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    os::unix::fs::{MetadataExt, symlink},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use rand::{Rng, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use rustix::fs::{AtFlags, CWD, Mode, Timespec, Timestamps};

use crate::support::{daemon::Daemon, *};
use crate::users::{BOB, set_mode, shell};

/// They are few, so that sources and destinations often have the same name.
const NAMES: [&str; 5] = ["a", "b", "c d", ".e", "-\u{e9}\n"];

/// Fills a directory, and adds what it makes to `made`. Links that lead somewhere lead among the sources or into
/// `outside`, since what is written through a link within the destination would depend on the order of copying.
fn fill(root: &Path, within: &Path, random: &mut StdRng, made: &mut Vec<PathBuf>) {
    let (depth, is_source) = (within.components().count(), !within.starts_with("dst"));
    for name in NAMES {
        let (relative, up) = (within.join(name), "../".repeat(depth));
        let path = root.join(&relative);
        match random.random_range(0..20) {
            0..5 if depth < 4 => {
                fs::create_dir(&path).unwrap();
                fill(root, &relative, random, made);
                set_mode(&path, *[0o755, 0o755, 0o777, 0o700, 0o1777].choose(random).unwrap());
                if is_source && random.random_bool(0.1) {
                    set_mode(&path, *[0o555, 0o300].choose(random).unwrap());
                }
            }
            5..11 => {
                let len = *[0, 1, 5000, 5000, 300_000].choose(random).unwrap();
                fs::write(&path, crate::support::random(random.random(), len)).unwrap();
                set_mode(&path, *[0o644, 0o644, 0o666, 0o600, 0o4755, 0o444, 0o200].choose(random).unwrap());
            }
            11..14 if is_source => {
                let sibling = NAMES.choose(random).unwrap().to_string();
                let targets =
                    [sibling, format!("{up}one/a"), format!("{up}two"), ".".into(), "nowhere".into()];
                symlink(targets.choose(random).unwrap(), &path).unwrap();
            }
            11 => {
                let own = format!("outside/{}", made.len());
                match random.random_range(0..3) {
                    0 => {
                        fs::write(root.join(&own), "old").map(|()| set_age(&root.join(&own), random)).unwrap()
                    }
                    1 => fs::create_dir(root.join(&own)).map(|()| set_age(&root.join(&own), random)).unwrap(),
                    _ => {}
                }
                symlink(up + &own, &path).unwrap();
            }
            // Opening a pipe would wait, so none has a name that anything else has.
            14 if is_source && depth > 1 => {
                let _ = rustix::fs::mkfifoat(CWD, path.with_file_name("pipe"), Mode::from_raw_mode(0o640));
                continue;
            }
            _ => continue,
        }
        set_age(&path, random);
        made.push(relative);
    }
}

fn set_age(path: &Path, random: &mut StdRng) {
    let time = Timespec { tv_sec: 1_500_000_000, tv_nsec: random.random_range(0..3) };
    let times = Timestamps { last_access: time, last_modification: time };
    rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
}

/// Makes a seed's files, and returns its arguments.
fn prepare(root: &Path, seed: u64) -> Vec<String> {
    let (mut random, mut made) = (StdRng::seed_from_u64(seed), Vec::new());
    for top in ["outside", "one", "two", "dst"] {
        fs::create_dir_all(root.join(top)).unwrap();
    }
    ["one", "two"].iter().for_each(|top| fill(root, Path::new(top), &mut random, &mut made));
    let mut sources = made.clone();
    sources.extend(["one", "one", "one", "two", "two", "two", "missing", "one/missing/a"].map(PathBuf::from));
    fill(root, Path::new("dst"), &mut random, &mut made);
    if random.random_bool(0.5) {
        fs::create_dir(root.join("dst/one")).unwrap();
        fill(root, Path::new("dst/one"), &mut random, &mut made);
    }

    let flags = [("-r", 0.8), ("-L", 0.3), ("-T", 0.2), ("--update", 0.4), ("--parents", 0.15)];
    let mut arguments =
        Vec::from_iter(flags.iter().filter(|it| random.random_bool(it.1)).map(|it| it.0.into()));
    let mut chosen = Vec::<&PathBuf>::new();
    for _ in 0..*[1, 1, 1, 2, 3].choose(&mut random).unwrap() {
        let source = sources.choose(&mut random).unwrap();
        // GNU cp takes a directory that it meets again for a hard link, and refuses it.
        let is_link_free = |path: &PathBuf| !root.join(path).is_symlink();
        let overlaps =
            |other: &&PathBuf| other.starts_with(source) || source.starts_with(other) || !is_link_free(other);
        if !chosen.iter().any(overlaps) && (chosen.is_empty() || is_link_free(source)) {
            chosen.push(source);
            // GNU cp 9.1 fails on the ending `/.` with --parents.
            let endings = &["", "", "/", "/."][..4 - usize::from(arguments.contains(&"--parents".into()))];
            let ending = if root.join(source).is_dir() { endings.choose(&mut random).unwrap() } else { "" };
            arguments.push(format!("{}{ending}", source.display()));
        }
    }
    let existing = format!("dst/{}", NAMES.choose(&mut random).unwrap());
    arguments.push(
        ["dst", "dst", "dst", "dst/", "new", "new/", "no/where", &existing]
            .choose(&mut random)
            .unwrap()
            .to_string(),
    );
    arguments
}

/// Each entry's type and permissions, and its bytes or its link.
fn describe(root: &Path) -> BTreeMap<PathBuf, (String, u32)> {
    let entries = walkdir::WalkDir::new(root).into_iter().map(Result::unwrap).map(|entry| {
        let (path, mode) = (entry.path(), entry.metadata().unwrap().mode());
        let content = match entry.file_type() {
            kind if kind.is_symlink() => fs::read_link(path).unwrap().into_os_string().into_encoded_bytes(),
            kind if kind.is_file() => fs::read(path).unwrap(),
            _ => Vec::new(),
        };
        (path.strip_prefix(root).unwrap().into(), (format!("{mode:o}"), crc32fast::hash(&content)))
    });
    entries.collect()
}

#[test]
fn the_tree_and_the_exit_status_are_gnu_cps() {
    require!(is_root(), crate::users::NOT_ROOT);
    let (daemon, first, mut seen) = (Daemon::start(), setting("SEED", 0), BTreeSet::new());
    for seed in first..first + setting("TREES", 300) {
        let both = tempfile::tempdir_in("/tmp").unwrap();
        set_mode(&both, 0o755);
        // Permissions stop only an ordinary user.
        let (uid, umask) = [(0, "022"), (BOB, "022"), (BOB, "027")][seed as usize % 3];
        let [(arguments, theirs, expected), (_, ours, actual)] = ["cp", "$0 cp"].map(|program| {
            let root = both.path().join(program.len().to_string());
            let arguments = prepare(&root, seed);
            // This clears set-user-id bits, which root's trees keep.
            if uid != 0 {
                Command::new("chown").args(["-hR", &format!("{uid}:{uid}")]).arg(&root).succeeds();
            }
            let mut command =
                shell(&daemon, uid, &format!(r#"umask {umask}; cd {root:?} && exec {program} "$@""#));
            (
                arguments.clone(),
                command.args(arguments).stdin(Stdio::null()).output().unwrap(),
                describe(&root),
            )
        });
        let differs = |path: &&PathBuf| expected.get(*path) != actual.get(*path);
        let paths = BTreeSet::from_iter(expected.keys().chain(actual.keys()).filter(differs));
        let differences =
            Vec::from_iter(paths.iter().map(|&path| (path, expected.get(path), actual.get(path))));
        assert!(
            differences.is_empty() && theirs.status == ours.status,
            "seed {seed}, user {uid}, {arguments:?}: {differences:?}\nGNU cp, {}: {}gpuferry, {}: {}",
            theirs.status,
            String::from_utf8_lossy(&theirs.stderr),
            ours.status,
            String::from_utf8_lossy(&ours.stderr)
        );
        let flags = arguments.into_iter().filter(|it| it.starts_with('-'));
        seen.extend(flags.map(|flag| (flag, theirs.status.success())));
    }
    assert!(seen.len() == 10 || first > 0, "not every flag both succeeded and failed: {seen:?}");
}
