//! Matching this process's paths with the daemon's folders. The match is by filesystem and inode, never by
//! text, since containers mount things at other paths. Every lookup here blocks, except the cached ones.

use std::{
    ffi::OsStr,
    fs,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{ffi::OsStrExt, fs::MetadataExt},
    },
    path::{Component, Path, PathBuf},
    sync::Arc,
    time::Instant,
};

use gpuferry_os::{file::identity, mounts::Location, text::printable};
use parking_lot::Mutex;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatVfsMountFlags, Statx, StatxFlags};

use super::local;
use crate::model::{Error, Result, error};
use crate::proto;

pub fn named<'a>(daemon: &'a proto::Daemon, name: &str) -> Option<&'a proto::Folder> {
    daemon.folders.iter().find(|folder| folder.name == name)
}

/// The innermost folder that holds a path, and the path beneath it. With `keep_name`, a link in the last
/// component is not followed.
pub fn containing<'a>(
    daemon: &'a proto::Daemon,
    path: &Path,
    write: bool,
    keep_name: bool,
) -> Option<(&'a proto::Folder, PathBuf)> {
    if daemon.folders.is_empty() {
        return None;
    }
    let real = local::resolve(path, keep_name).ok()?;
    let stat = |path: &Path| Location::of(path, false).ok();
    let exists = stat(&real).map(|stat| (real.as_path(), Some(stat)));
    let (folder, root) =
        innermost(daemon, exists.into_iter().chain(real.ancestors().skip(1).map(|it| (it, stat(it)))))?;
    // A folder that is mounted read-only here must not become writable through the daemon's mount.
    if write && rustix::fs::statvfs(root).ok()?.f_flag.contains(StatVfsMountFlags::RDONLY) {
        return None;
    }
    Some((folder, beneath(root, &real)?))
}

/// [`containing`] for a directory to read in, from the kernel's caches alone. `None` may just mean a cache miss.
fn containing_cached<'a>(daemon: &'a proto::Daemon, path: &Path) -> Option<(&'a proto::Folder, PathBuf)> {
    let tops = daemon.folders.iter().filter_map(local_root);
    let top = tops.filter(|top| path.starts_with(top)).max()?;
    // With no links and no `..`, the path is its own real path.
    if path.components().any(|part| part == Component::ParentDir) {
        return None;
    }
    let open = |path: &Path| open_cached(CWD, path, ResolveFlags::empty());
    open_cached(open(top)?, &beneath(top, path)?, ResolveFlags::NO_XDEV)?;
    let stat = |path: &Path| Location::from_statx(&stat_cached(open(path)?, Location::WANTED)?);
    let inside = path.ancestors().take_while(|it| it.starts_with(top));
    let (folder, root) = innermost(daemon, inside.map(|it| (it, stat(it))))?;
    Some((folder, beneath(root, path)?))
}

/// The directory that was looked up last. The answer serves every read that had been submitted by then, as well
/// as its own lookup would have, so a burst of reads in one directory needs few lookups.
#[derive(Default)]
pub(crate) struct LastDirectory(Mutex<Option<Directory>>);

struct Directory {
    path: PathBuf,
    daemon: Arc<proto::Daemon>,
    looked_up: Instant,
    /// The index of its folder, and its path beneath that.
    folder: usize,
    beneath: PathBuf,
}

impl Directory {
    fn look_up(daemon: &Arc<proto::Daemon>, path: &Path) -> Option<Self> {
        let looked_up = Instant::now();
        let (folder, beneath) = containing_cached(daemon, path)?;
        let folder = daemon.folders.iter().position(|it| it.name == folder.name)?;
        let beneath = if beneath == Path::new(".") { PathBuf::new() } else { beneath };
        Some(Self { path: path.into(), daemon: daemon.clone(), looked_up, folder, beneath })
    }
}

impl LastDirectory {
    /// [`containing_cached`], for a file whose read was submitted at that time.
    pub fn containing<'a>(
        &self,
        daemon: &'a Arc<proto::Daemon>,
        file: &Path,
        submitted: Instant,
    ) -> Option<(&'a proto::Folder, PathBuf)> {
        // `file_name` drops a trailing slash, which a file must refuse.
        let name = file.file_name().filter(|name| file.as_os_str().as_bytes().ends_with(name.as_bytes()))?;
        let (parent, mut last) = (file.parent()?, self.0.lock());
        let serves = |it: &Directory| {
            it.looked_up > submitted && it.path.as_os_str() == parent && Arc::ptr_eq(&it.daemon, daemon)
        };
        if !last.as_ref().is_some_and(serves) {
            *last = Directory::look_up(daemon, parent);
        }
        let directory = last.as_ref()?;
        // The file is neither a link nor a mount point.
        open_cached(open_cached(CWD, parent, ResolveFlags::empty())?, name.as_ref(), ResolveFlags::NO_XDEV)?;
        Some((&daemon.folders[directory.folder], directory.beneath.join(name)))
    }
}

/// The identity of a file beneath a folder, from the kernel's caches alone. `None` may just mean a cache miss.
pub fn identity_cached(folder: &proto::Folder, path: &Path) -> Option<(u64, u64, u64)> {
    let identity_of =
        |file: &OwnedFd| Some(identity(&stat_cached(file, StatxFlags::INO | StatxFlags::BTIME)?));
    let root = open_cached(CWD, local_root(folder)?, ResolveFlags::empty())?;
    identity_of(&root).filter(|seen| (seen.0, seen.1) == (folder.filesystem, folder.inode))?;
    identity_of(&open_cached(root, path, ResolveFlags::NO_XDEV | ResolveFlags::BENEATH)?)
}

/// A network filesystem may contact its server even for a cached lookup. So those look only inside folders on
/// local filesystems, and cross no mount point inside them.
fn local_root(folder: &proto::Folder) -> Option<&Path> {
    (folder.filesystem_kind() == proto::FilesystemKind::Local)
        .then(|| Path::new(OsStr::from_bytes(&folder.path)))
}

fn open_cached(directory: impl AsFd, path: &Path, more: ResolveFlags) -> Option<OwnedFd> {
    let how = ResolveFlags::CACHED | ResolveFlags::NO_SYMLINKS | more;
    rustix::fs::openat2(directory, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty(), how).ok()
}

fn stat_cached(file: impl AsFd, wanted: StatxFlags) -> Option<Statx> {
    rustix::fs::statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, wanted).ok()
}

/// The first of a real path's ancestors that is one of the daemon's folders.
fn innermost<'a, 'p>(
    daemon: &'a proto::Daemon,
    ancestors: impl Iterator<Item = (&'p Path, Option<Location>)>,
) -> Option<(&'a proto::Folder, &'p Path)> {
    let mut mount = None;
    for (ancestor, stat) in ancestors {
        let stat = stat?;
        // Beyond a mount point, the daemon may see another file under the same name.
        if *mount.get_or_insert(stat.mount) != stat.mount {
            return None;
        }
        if let Some(folder) = daemon.folders.iter().find(|it| (it.filesystem, it.inode) == stat.identity) {
            return Some((folder, ancestor));
        }
    }
    None
}

fn beneath(root: &Path, real: &Path) -> Option<PathBuf> {
    Some(Path::new(if root == real { "." } else { "" }).join(real.strip_prefix(root).ok()?))
}

/// Where this process sees a path beneath a folder.
pub fn visible_path(daemon: &proto::Daemon, name: &str, path: &Path) -> Result<PathBuf> {
    let folder = named(daemon, name).ok_or_else(|| unknown(daemon, name))?;
    let root = Path::new(OsStr::from_bytes(&folder.path));
    if !fs::metadata(root).is_ok_and(|seen| (seen.dev(), seen.ino()) == (folder.filesystem, folder.inode)) {
        return Err(error!(
            ENOENT,
            "folder {name} is not at {} for this process; give the path where it is mounted",
            printable(root)
        ));
    }
    let joined = root.join(path);
    let inside = local::real_path(joined.components().as_path()).map_or_else(
        |_| path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)),
        |real| real.starts_with(root),
    );
    if path.is_absolute() || !inside {
        return Err(error!(
            EACCES,
            "{name}:{} leads outside its folder; use a relative path that stays inside",
            printable(path)
        ));
    }
    Ok(joined)
}

pub fn unknown(daemon: &proto::Daemon, name: &str) -> Error {
    let known = daemon.folders.iter().map(|folder| folder.name.as_str()).collect::<Vec<_>>().join(", ");
    let (name, known) = (printable(name), if known.is_empty() { "no folder" } else { &known });
    error!(
        ENOENT,
        "unknown folder '{name}': the daemon serves {known}; for a file with a colon in its name, write ./{name}:..."
    )
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn daemon(root: &Path) -> proto::Daemon {
        let folder = |name: &str, path: &Path, seen_as: &Path| {
            let seen = fs::metadata(path).unwrap();
            proto::Folder {
                name: name.into(),
                path: seen_as.as_os_str().as_bytes().into(),
                filesystem: seen.dev(),
                inode: seen.ino(),
                filesystem_kind: proto::FilesystemKind::Local.into(),
                ..Default::default()
            }
        };
        let folders = vec![
            folder("outer", root, root),
            folder("inner", &root.join("a/b"), Path::new("/mounted/elsewhere")),
        ];
        proto::Daemon { folders, ..Default::default() }
    }

    #[test]
    fn the_lookup_that_cannot_block_agrees_with_the_full_one_or_gives_no_answer() {
        let temporary = tempfile::tempdir().unwrap();
        let root = &temporary.path().canonicalize().unwrap();
        fs::create_dir_all(root.join("a/b")).unwrap();
        ["f", "a/f", "a/b/f"].iter().for_each(|name| fs::write(root.join(name), "").unwrap());
        symlink("a/b/f", root.join("link")).unwrap();
        symlink("a/b", root.join("way")).unwrap();
        let (mut daemon, last, submitted) =
            (Arc::new(daemon(root)), LastDirectory::default(), Instant::now());
        let named = |held: Option<(&proto::Folder, PathBuf)>| {
            held.map(|(folder, path)| format!("{}:{}", folder.name, path.display()))
        };
        for (path, expected, is_plain) in [
            ("f", Some("outer:f"), true),
            ("a/./f", Some("outer:a/f"), true),
            ("a/b/f", Some("inner:f"), true),
            ("link", Some("inner:f"), false),
            ("way/f", Some("inner:f"), false),
            ("a/b/../f", Some("outer:a/f"), false),
            ("a/b/new", Some("inner:new"), false),
            ("f/", None, false),
        ] {
            let (path, expected) =
                (std::path::absolute(root.join(path)).unwrap(), expected.map(String::from));
            assert_eq!(named(containing(&daemon, &path, false, false)), expected, "{path:?}");
            // Any mount or rename on the machine can make one cached lookup fail.
            let at_once = (0..100).find_map(|_| named(last.containing(&daemon, &path, submitted)));
            assert_eq!(at_once, expected.filter(|_| is_plain), "{path:?}");
        }
        // Lustre's device numbers look like a block device's.
        let folders = &mut Arc::make_mut(&mut daemon).folders;
        folders.iter_mut().for_each(|it| it.set_filesystem_kind(proto::FilesystemKind::Network));
        assert_eq!(named(last.containing(&daemon, &root.join("f"), submitted)), None);
    }

    #[test]
    fn a_lookup_does_not_serve_a_read_that_was_submitted_after_it() {
        let temporary = tempfile::tempdir().unwrap();
        let root = &temporary.path().canonicalize().unwrap();
        let fill = || fs::create_dir_all(root.join("a/b")).and_then(|()| fs::write(root.join("a/b/f"), ""));
        fill().unwrap();
        let (daemon, last) = (Arc::new(daemon(root)), LastDirectory::default());
        let folder_now = || {
            let submitted = Instant::now();
            (0..100).find_map(|_| Some(&*last.containing(&daemon, &root.join("a/b/f"), submitted)?.0.name))
        };
        assert_eq!(folder_now(), Some("inner"));
        fs::rename(root.join("a/b"), root.join("moved")).unwrap();
        fill().unwrap();
        assert_eq!(folder_now(), Some("outer"));
    }
}
