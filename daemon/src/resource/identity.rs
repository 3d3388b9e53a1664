//! Acting as a client: its user, group and supplementary groups, and none of the daemon's capabilities.
//!
//! Credentials are switched for one thread at a time, by the raw system calls; libc's own would change
//! every thread. The effective ids change, not only the filesystem ones, since FUSE checks those. The
//! real and saved ones stay, so a client gains no right to signal or trace us.

use std::{
    cell::Cell,
    fs, io,
    marker::PhantomData,
    os::fd::AsFd,
    sync::{Arc, LazyLock},
};

use gpuferry_os::socket::{Peer, kernel_identifies_peers, peer_groups};
use gpuferry_proto::Error;
use rustix::{
    process::{Gid, Uid, getegid, geteuid, getgroups},
    thread::{
        CapabilitySet, CapabilitySets, capabilities, set_capabilities, set_keep_capabilities,
        set_thread_groups, set_thread_res_gid, set_thread_res_uid,
    },
};

use crate::{base::Result, policy::Job};

#[derive(Debug, Clone, PartialEq)]
struct Credentials {
    uid: u32,
    gid: u32,
    /// Sorted.
    groups: Vec<Gid>,
    capabilities: CapabilitySet,
}

struct Own {
    credentials: Credentials,
    sets: CapabilitySets,
    identifies_callers: bool,
    can_switch: bool,
}

/// First read on the main thread, before any thread has switched.
static OWN: LazyLock<Own> = LazyLock::new(|| {
    let none = CapabilitySet::empty();
    let sets =
        capabilities(None).unwrap_or(CapabilitySets { effective: none, permitted: none, inheritable: none });
    let groups = sorted(getgroups().unwrap_or_default());
    let identifies_callers = kernel_identifies_peers().unwrap_or(false);
    let can_switch = identifies_callers
        && sets.effective.contains(CapabilitySet::SETUID | CapabilitySet::SETGID)
        // A user namespace may grant the capabilities and still forbid this call.
        && set_thread_groups(&groups).is_ok()
        // Without this, a non-root daemon's thread would lose its capabilities after acting as root.
        && (geteuid().is_root() || set_keep_capabilities(true).is_ok());
    let (uid, gid) = (geteuid().as_raw(), getegid().as_raw());
    let credentials = Credentials { uid, gid, groups, capabilities: sets.effective };
    Own { credentials, sets, identifies_callers, can_switch }
});

thread_local! {
    static IS_SWITCHED: Cell<bool> = const { Cell::new(false) };
}

fn sorted(mut groups: Vec<Gid>) -> Vec<Gid> {
    groups.sort_by_key(|group| group.as_raw());
    groups
}

/// Whether this thread has just these groups. For all but the longest lists, it allocates nothing.
fn has_groups(wanted: &[Gid]) -> io::Result<bool> {
    let mut own = [0; 256];
    // SAFETY: the kernel writes at most the given count into the local.
    let Ok(count) = usize::try_from(unsafe { libc::getgroups(own.len() as i32, own.as_mut_ptr()) }) else {
        return Ok(sorted(getgroups()?) == wanted);
    };
    own[..count].sort_unstable();
    Ok(own[..count].iter().copied().eq(wanted.iter().map(|group| group.as_raw())))
}

/// Whether this daemon can act as other users.
pub fn can_switch() -> bool {
    OWN.can_switch
}

/// Whether the kernel says who each caller is. If not, only the permissions of the socket files keep other
/// users out, so the daemon serves its own user alone.
pub fn identifies_callers() -> bool {
    OWN.identifies_callers
}

/// A connection's peer. gVisor may report this process as the peer, and the pid is then 0 for unknown.
pub fn peer_of(socket: impl AsFd) -> io::Result<Peer> {
    let peer = Peer::of(socket)?;
    let is_unknown = !OWN.identifies_callers && peer.pid == std::process::id();
    Ok(Peer { pid: if is_unknown { 0 } else { peer.pid }, ..peer })
}

/// The process at the other end of a connection.
#[derive(Debug)]
pub struct Caller {
    pub peer: Peer,
    pub job: Job,
    groups: Vec<Gid>,
    /// The credentials that a thread assumes to work for the caller, or `None` if they are the daemon's own.
    acting: Option<Credentials>,
}

impl Caller {
    pub fn of(socket: impl AsFd) -> io::Result<Self> {
        let peer = peer_of(&socket)?;
        let groups = if OWN.identifies_callers { peer_groups(&socket)? } else { Vec::new() };
        let groups = sorted(groups.into_iter().map(Gid::from_raw_unchecked).collect());
        let cgroup = fs::read(format!("/proc/{}/cgroup", peer.pid)).unwrap_or_default();
        let own = &OWN.credentials;
        let capabilities = root_capabilities(peer).unwrap_or(CapabilitySet::empty()) & own.capabilities;
        let acting = if OWN.can_switch {
            Credentials { uid: peer.uid, gid: peer.gid, groups: groups.clone(), capabilities }
        } else {
            Credentials { capabilities, ..own.clone() }
        };
        Ok(Self {
            peer,
            job: Job::of(peer.uid, &cgroup),
            groups,
            acting: Some(acting).filter(|acting| acting != own),
        })
    }

    /// The daemon itself, as the caller of its own files.
    pub fn daemon() -> Arc<Self> {
        static DAEMON: LazyLock<Arc<Caller>> = LazyLock::new(|| {
            let Credentials { uid, gid, ref groups, .. } = OWN.credentials;
            let peer = Peer { uid, gid, pid: std::process::id() };
            Arc::new(Caller { peer, job: Job::of(uid, b""), groups: groups.clone(), acting: None })
        });
        DAEMON.clone()
    }

    pub fn is_own_user(&self) -> bool {
        self.peer.uid == OWN.credentials.uid
    }

    /// Whether the daemon can open files with no more than this caller's rights.
    pub fn may_open_paths(&self) -> bool {
        OWN.can_switch || self.is_own_user()
    }

    /// Whether the caller is root but the daemon lacks root's rights over files, so it can open more itself.
    pub fn outranks_daemon(&self) -> bool {
        let is_unknown = !OWN.identifies_callers && self.peer.pid == 0;
        self.peer.uid == 0
            && (is_unknown || !OWN.credentials.capabilities.contains(CapabilitySet::DAC_OVERRIDE))
    }

    pub fn is_in_group(&self, group: u32) -> bool {
        self.peer.gid == group || self.groups.iter().any(|member| member.as_raw() == group)
    }

    pub fn differs_from_daemon(&self) -> bool {
        self.acting.is_some()
    }

    /// Makes this thread act as the caller until the result is dropped. Start no thread
    /// meanwhile: it would inherit the caller's credentials and keep them.
    pub fn assume(&self) -> Result<Assumed> {
        assume(self.acting.as_ref())
    }
}

/// Like [`Caller::assume`], for a file's owner. It does nothing if the daemon cannot switch, or can already
/// access other users' files.
pub fn assume_owner(uid: u32, gid: u32, also_in: u32) -> Result<Assumed> {
    let groups = vec![Gid::from_raw_unchecked(also_in)];
    let owner = Credentials { uid, gid, groups, capabilities: CapabilitySet::empty() };
    let has_rights = OWN.credentials.capabilities.contains(CapabilitySet::DAC_OVERRIDE);
    assume(Some(&owner).filter(|_| OWN.can_switch && !has_rights))
}

fn assume(acting: Option<&Credentials>) -> Result<Assumed> {
    let Some(acting) = acting.filter(|_| !IS_SWITCHED.get()) else {
        return Ok(Assumed(false, PhantomData));
    };
    IS_SWITCHED.set(true);
    let assumed = Assumed(true, PhantomData);
    let (uid, remedy) = (acting.uid, "see its user namespace and seccomp profile");
    let failed =
        |error| Error::new(libc::EPERM, format!("the daemon cannot act as user {uid}: {error}; {remedy}"));
    acting.apply().map(|()| assumed).map_err(failed)
}

/// The effective capabilities of a caller that is root, since root's rights over files come from them. Other
/// users get none, and neither does root of another user namespace.
fn root_capabilities(peer: Peer) -> Option<CapabilitySet> {
    let user_namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/user")).ok();
    if peer.uid != 0 || user_namespace(&peer.pid.to_string()) != user_namespace("self") {
        return None;
    }
    let status = fs::read_to_string(format!("/proc/{}/status", peer.pid)).ok()?;
    let field = |name| status.lines().find_map(|line| line.strip_prefix(name));
    // The pid may have been reused by another process since the caller connected.
    field("Uid:")?.split_whitespace().nth(1).filter(|&effective| effective == "0")?;
    u64::from_str_radix(field("CapEff:")?.trim(), 16).ok().map(CapabilitySet::from_bits_retain)
}

impl Credentials {
    /// Needs the daemon's own capabilities to be in effect.
    fn apply(&self) -> io::Result<()> {
        if OWN.can_switch {
            set_thread_groups(&self.groups)?;
            set_thread_res_gid(None, Gid::from_raw_unchecked(self.gid), None)?;
            set_thread_res_uid(None, Uid::from_raw_unchecked(self.uid), None)?;
        }
        set_capabilities(None, CapabilitySets { effective: self.capabilities, ..OWN.sets })?;
        let now = (geteuid().as_raw(), getegid().as_raw(), capabilities(None)?.effective);
        if now != (self.uid, self.gid, self.capabilities) || !has_groups(&self.groups)? {
            return Err(io::Error::other("its credentials did not change as asked"));
        }
        Ok(())
    }
}

/// Restores the daemon's credentials on its thread when dropped.
pub struct Assumed(bool, PhantomData<*const ()>);

impl Drop for Assumed {
    fn drop(&mut self) {
        if self.0 {
            let restored = set_capabilities(None, OWN.sets)
                .map_err(io::Error::from)
                .and_then(|()| OWN.credentials.apply());
            restored.expect("a thread that is stuck as one client must not work for the next");
            IS_SWITCHED.set(false);
        }
    }
}
