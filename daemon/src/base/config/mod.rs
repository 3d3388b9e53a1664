//! The daemon's settings, from a TOML file or flags.

mod cache;
mod limits;
mod values;

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    fmt, fs,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

pub use cache::CacheConfig;
use gpuferry_os::{
    socket::abstract_name,
    text::{nearest, printable},
};
use gpuferry_proto::GpuContext;
pub use limits::{Limits, descriptor_limit};
use serde::Deserialize;
pub use values::{Device, EngineChoice};
use values::{Group, Size, SocketMode};

use super::error::StartError;

/// What the daemon serves, and how.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
#[non_exhaustive]
pub struct Config {
    /// The gRPC socket. By default `/run/gpuferry/nodeN.sock`.
    pub socket: Option<PathBuf>,
    /// The NUMA node to bind threads and memory to.
    pub numa_node: Option<u32>,
    /// How to issue file I/O.
    pub engine: EngineChoice,
    /// When to hold a context on a GPU.
    #[serde(deserialize_with = "by_name")]
    pub gpu_context: GpuContext,
    /// Whether clients may pass files that lie outside the folders.
    pub accept_descriptors: bool,
    /// Where to serve Prometheus metrics, if anywhere: `HOST:PORT`, `:PORT`, or a port of the loopback address.
    /// `{node}` in it stands for the NUMA node.
    pub metrics: Option<String>,
    /// The served directories, by name.
    pub folders: BTreeMap<String, FolderConfig>,
    pub(crate) socket_mode: Option<SocketMode>,
    pub(crate) socket_group: Option<Group>,
    pub(crate) operator_group: Option<Group>,
    pub(crate) drain_seconds: u32,
    pub(crate) stall_seconds: std::num::NonZeroU32,
    pub(crate) profile_directory: Option<PathBuf>,
    pub(crate) peer_directory: Option<PathBuf>,
    pub(crate) cache: CacheConfig,
    pub(crate) limits: Limits,
    pub(crate) scheduler: QueueTimes,
}

/// How much I/O, measured in the drive's time, one job may have queued while others are waiting for the drive.
#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct QueueTimes {
    pub queue_time_us: u32,
    /// For network and FUSE mounts, where a request takes milliseconds even without load.
    pub network_queue_time_us: u32,
}

impl Default for QueueTimes {
    fn default() -> Self {
        Self { queue_time_us: 1000, network_queue_time_us: 20_000 }
    }
}

fn by_name<'a, D: serde::Deserializer<'a>>(from: D) -> Result<GpuContext, D::Error> {
    parse_gpu_context(&String::deserialize(from)?).map_err(serde::de::Error::custom)
}

/// Reads the `gpu_context` setting, in any letter case and with any separator between its words.
pub fn parse_gpu_context(text: &str) -> Result<GpuContext, String> {
    values::keyword(text).parse()
}

impl Default for Config {
    fn default() -> Self {
        Self {
            socket: None,
            numa_node: None,
            engine: EngineChoice::Auto,
            gpu_context: GpuContext::FirstUse,
            accept_descriptors: true,
            folders: BTreeMap::new(),
            socket_mode: None,
            socket_group: None,
            operator_group: None,
            drain_seconds: 10,
            stall_seconds: const { std::num::NonZeroU32::new(30).unwrap() },
            metrics: None,
            profile_directory: None,
            peer_directory: None,
            cache: CacheConfig::default(),
            limits: Limits::default(),
            scheduler: QueueTimes::default(),
        }
    }
}

/// A served directory.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct FolderConfig {
    /// The directory.
    pub path: PathBuf,
    #[serde(default)]
    pub(crate) device: Option<Device>,
    #[serde(default)]
    pub(crate) read_only: bool,
    pub(crate) bytes_per_second: Option<Size>,
    #[serde(default)]
    pub(crate) cache: bool,
}

impl Config {
    /// Reads a TOML file. Relative paths in it start at the file's directory.
    pub fn load(path: &Path) -> Result<Self, StartError> {
        let failed = |why: &dyn fmt::Display| {
            let lines: Vec<_> = why.to_string().lines().map(|line| printable(line).to_string()).collect();
            let (path, why) = (printable(path), lines.join("\n"));
            StartError::Config(format!("cannot use the configuration {path}: {why}"))
        };
        let bytes = fs::read(path).map_err(|error| failed(&error))?;
        let text = String::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
        let text = text.ok_or_else(|| failed(&"it is not UTF-8 text; save it as UTF-8"))?;
        let mut config: Self = toml::from_str(&text).map_err(|error| failed(&with_suggestion(&error)))?;
        config.limits.check().map_err(|why| failed(&why))?;
        let base = path.parent().unwrap_or(Path::new(""));
        config.cache.resolve(base).map_err(|why| failed(&why))?;
        for (name, folder) in &mut config.folders {
            check_name(name).map_err(|why| failed(&why))?;
            if folder.path.as_os_str().is_empty() {
                return Err(failed(&format!("folder {name} has an empty path")));
            }
            if folder.cache && config.cache.directories.is_empty() {
                let remedy = "add a [cache] table with directories = [\"/path/on/a/local/drive\"]";
                return Err(failed(&format!(
                    "folder {name} has cache = true, but there is no cache; {remedy}"
                )));
            }
            folder.path = base.join(&folder.path);
        }
        let socket = config.socket.as_mut().filter(|it| abstract_name(it).is_none());
        for path in socket.into_iter().chain(&mut config.profile_directory).chain(&mut config.peer_directory)
        {
            *path = base.join(&path);
        }
        Ok(config)
    }

    /// The directory through which this daemon coordinates with others that use the same drives.
    pub(crate) fn peer_directory(&self) -> Option<PathBuf> {
        let usual = Path::new(gpuferry_os::socket::RUN_DIRECTORY);
        let is_usual = self.socket_path().parent() == Some(usual);
        self.peer_directory.clone().or_else(|| is_usual.then(|| usual.join("peers")))
    }

    /// The file that holds jobs' limits: with the other daemons', or else beside the socket if that is a file.
    pub(crate) fn jobs_path(&self, has_peers: bool) -> Option<PathBuf> {
        let socket = self.socket_path();
        match self.peer_directory().filter(|_| has_peers) {
            Some(directory) => Some(directory.join("v1.jobs")),
            None => abstract_name(&socket).is_none().then(|| socket.with_added_extension("jobs")),
        }
    }

    pub(crate) fn metrics_address(&self) -> Option<String> {
        Some(self.metrics.as_ref()?.replace("{node}", &self.numa_node.unwrap_or(0).to_string()))
    }

    pub(crate) fn socket_path(&self) -> PathBuf {
        let name = format!("node{}.sock", self.numa_node.unwrap_or(0));
        self.socket.clone().unwrap_or_else(|| Path::new(gpuferry_os::socket::RUN_DIRECTORY).join(name))
    }
}

/// Adds the nearest known key to an error about an unknown one. serde's message quotes all the candidates.
fn with_suggestion(error: &toml::de::Error) -> String {
    let suggest = || {
        let (key, known) = error.message().strip_prefix("unknown field `")?.rsplit_once("`, expected")?;
        nearest(key, known.split('`').skip(1).step_by(2))
    };
    suggest().map_or(error.to_string(), |known| format!("{error}the nearest known key is `{known}`"))
}

fn check_name(name: &str) -> Result<(), String> {
    if gpuferry_proto::is_folder_name(name) {
        return Ok(());
    }
    Err(format!("'{}' cannot name a folder; use up to 64 letters, digits, '_', '-' and '.'", printable(name)))
}

impl FolderConfig {
    /// Parses `NAME=DIR[:DEVICE]`. A colon that no device follows belongs to the directory.
    pub fn parse(flag: &OsStr) -> Result<(String, Self), String> {
        let mut parts = flag.as_bytes().splitn(2, |&byte| byte == b'=');
        let (Some(name), Some(rest @ [_, ..])) = (parts.next(), parts.next()) else {
            return Err("expected NAME=DIR or NAME=DIR:DEVICE, such as nvme0=/mnt/nvme0:0".into());
        };
        let name = String::from_utf8_lossy(name).into_owned();
        check_name(&name)?;
        let with_device = rest.iter().rposition(|&byte| byte == b':').and_then(|colon| {
            Some((&rest[..colon], Some(str::from_utf8(&rest[colon + 1..]).ok()?.parse().ok()?)))
        });
        let (path, device) = with_device.unwrap_or((rest, None));
        let path = OsStr::from_bytes(path).into();
        Ok((name, Self { path, device, read_only: false, bytes_per_second: None, cache: false }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn load(text: &str) -> Result<Config, String> {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("c.toml"), text).unwrap();
        Config::load(&directory.path().join("c.toml")).map_err(|error| error.to_string())
    }

    #[test]
    fn a_folder_flag_takes_a_device_only_where_there_is_one() {
        let parse = |flag: &str| FolderConfig::parse(flag.as_ref()).map(|(_, it)| (it.path, it.device));
        assert_eq!(parse("a=/x"), Ok(("/x".into(), None)));
        assert_eq!(parse("a=/x:3"), Ok(("/x".into(), Some(Device::Index(3)))));
        assert_eq!(parse("a=/x:1:host"), Ok(("/x:1".into(), Some(Device::Host))));
        assert_eq!(parse("a=/run=1:b"), Ok(("/run=1:b".into(), None)));
        for bad in ["/x", "a=", "=/x", "a/b=/x", "..=/x"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }

    #[test]
    fn a_file_from_windows_loads() {
        let config =
            load("\u{feff}engine = 'threads'\r\n[folders.a]\r\npath = '/x'\r\ndevice = 1\r\n").unwrap();
        assert_eq!(config.engine, EngineChoice::Threads);
        assert_eq!(config.folders["a"], FolderConfig::parse("a=/x:1".as_ref()).unwrap().1);
    }

    #[test]
    fn keywords_are_read_in_any_letter_case() {
        let config = load("engine = 'IO-Uring'\ngpu_context = 'First Use'").unwrap();
        assert_eq!((config.engine, config.gpu_context), (EngineChoice::IoUring, GpuContext::FirstUse));
    }

    #[test]
    fn mistakes_are_named_with_their_line() {
        assert!(load("\nnuma_nod = 1").unwrap_err().contains("line 2"));
        for (text, known) in [
            ("Socket-Group = 1", "socket_group"),
            ("[folder.a]", "folders"),
            ("[folders.a]\nreadonly = true", "read_only"),
        ] {
            assert!(load(text).unwrap_err().ends_with(&format!("nearest known key is `{known}`")), "{text}");
        }
        assert!(load("[folders.a]\npath = '/x'\ndevice = -1").unwrap_err().contains("GPU's number"));
        assert!(load("[folders.'a b']\npath = '/x'").unwrap_err().contains("cannot name a folder"));
        assert!(load("socket_mode = 660").unwrap_err().contains("octal"));
        assert!(load("socket_group = 'no such group'").unwrap_err().contains("no such group;"));
        assert!(load("[limits]\ncredits = 1").unwrap_err().contains("from 64"));
        for (text, message) in [
            ("[folders.a]\npath = '/x'\ncache = true", "there is no cache; add a [cache] table"),
            ("[cache]\ndirectories = ['/a', '/b', '/a/']", "lists /a/ twice"),
            ("[cache]\ndirectories = ['']", "an empty path"),
            ("[cache]\ndirectories = ['/a']\nmax_bytes = 500", "give it a unit"),
            ("[cache]\ndirectory = ['/a']", "nearest known key is `directories`"),
        ] {
            assert!(load(text).unwrap_err().contains(message), "{text}");
        }
    }
}
