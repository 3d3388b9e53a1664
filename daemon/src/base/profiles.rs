//! Tuned settings, kept as one TOML file for each drive.

use std::{
    collections::HashMap,
    env, fs,
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
    time::SystemTime,
};

use gpuferry_os::text::printable;
use gpuferry_proto::{CopyCosts, CopySpeed, Error, Profile, Route, Tuned, Tuning};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::error::{Result, invalid};

/// Format 2 adds the section `copy`. A file without that is written as format 1, which every release reads.
const FORMAT: u32 = 2;

/// All that is stored for a drive.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct DriveProfile {
    pub tuned: Profile,
    pub copy_costs: Option<CopyCosts>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Stored {
    version: u32,
    host: Option<Section>,
    gpu: Option<Section>,
    copy: Option<CopySection>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct CopySection {
    context_ns: u64,
    import_ns: u64,
    client: Option<SpeedSection>,
    staged: Option<SpeedSection>,
    gds: Option<SpeedSection>,
}

#[derive(Serialize, Deserialize)]
#[serde(transparent)]
struct SpeedSection(#[serde(with = "SpeedFields")] CopySpeed);

#[derive(Serialize, Deserialize)]
#[serde(remote = "CopySpeed", deny_unknown_fields)]
struct SpeedFields {
    read_bytes_per_second: u64,
    write_bytes_per_second: u64,
    latency_ns: u64,
}

impl From<CopyCosts> for CopySection {
    fn from(CopyCosts { context_ns, import_ns, client, staged, gds }: CopyCosts) -> Self {
        let [client, staged, gds] = [client, staged, gds].map(|speed| speed.map(SpeedSection));
        Self { context_ns, import_ns, client, staged, gds }
    }
}

impl From<CopySection> for CopyCosts {
    fn from(CopySection { context_ns, import_ns, client, staged, gds }: CopySection) -> Self {
        let [client, staged, gds] = [client, staged, gds].map(|section| Some(section?.0));
        Self { context_ns, import_ns, client, staged, gds }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Section {
    block_size: u32,
    queue_depth: u32,
    parallelism: u32,
    single_submit: bool,
    sequential_requests: bool,
    route: String,
    #[serde(default)]
    read_bytes_per_second: u64,
    #[serde(default)]
    write_bytes_per_second: u64,
}

impl From<Tuned> for Section {
    fn from(tuned: Tuned) -> Self {
        let tuning = tuned.tuning.unwrap_or_default();
        Self {
            block_size: tuning.block_size,
            queue_depth: tuning.queue_depth,
            parallelism: tuning.parallelism,
            single_submit: tuning.single_submit(),
            sequential_requests: tuning.sequential_requests(),
            route: tuned.route().name().into(),
            read_bytes_per_second: tuned.read_bytes_per_second,
            write_bytes_per_second: tuned.write_bytes_per_second,
        }
    }
}

impl TryFrom<Section> for Tuned {
    type Error = String;

    fn try_from(section: Section) -> Result<Self, String> {
        let tuning = Tuning {
            block_size: section.block_size,
            queue_depth: section.queue_depth,
            parallelism: section.parallelism,
            single_submit: Some(section.single_submit),
            sequential_requests: Some(section.sequential_requests),
        };
        tuning.check()?;
        let route = section.route.to_ascii_lowercase().parse::<Route>();
        Ok(Self {
            tuning: Some(tuning),
            route: route.map_err(|why| format!("route: {why}"))?.into(),
            read_bytes_per_second: section.read_bytes_per_second,
            write_bytes_per_second: section.write_bytes_per_second,
        })
    }
}

fn version_of(text: &str) -> Option<i64> {
    text.parse::<toml::Table>().ok()?.get("version")?.as_integer()
}

fn parse(text: &str) -> Result<DriveProfile, String> {
    if let Some(version) = version_of(text).filter(|version| !(1..=FORMAT.into()).contains(version)) {
        return Err(format!("it has format {version}, and this release knows 1 to {FORMAT}"));
    }
    let with_line = |error: toml::de::Error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        format!("line {}: {}", before.filter(|&byte| byte == b'\n').count() + 1, error.message())
    };
    let Stored { host, gpu, copy, .. } = toml::from_str(text).map_err(with_line)?;
    let tuned =
        Profile { host: host.map(Tuned::try_from).transpose()?, gpu: gpu.map(Tuned::try_from).transpose()? };
    Ok(DriveProfile { tuned, copy_costs: copy.map(Into::into) })
}

/// Under systemd's state directory if there is one, else /var/lib for root, else the user's state directory.
fn default_directory() -> Option<PathBuf> {
    let named = |name| env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let system = || rustix::process::geteuid().is_root().then(|| "/var/lib/gpuferry".into());
    let own = || {
        Some(named("XDG_STATE_HOME").or_else(|| Some(named("HOME")?.join(".local/state")))?.join("gpuferry"))
    };
    Some(named("STATE_DIRECTORY").or_else(system).or_else(own)?.join("profiles"))
}

/// The directory of profile files. Every method blocks.
pub struct Profiles {
    directory: Option<PathBuf>,
    /// The unusable files that have been logged, each with its modification time at that point.
    reported: Mutex<HashMap<PathBuf, Option<SystemTime>>>,
}

impl Profiles {
    pub fn new(directory: Option<PathBuf>) -> Self {
        Self { directory: directory.or_else(default_directory), reported: Mutex::default() }
    }

    fn path(&self, drive: &str) -> Option<PathBuf> {
        Some(self.directory.as_ref()?.join(format!("{drive}.toml")))
    }

    /// A drive's profile. One that cannot be used is logged once, and counts as empty.
    pub fn load(&self, drive: &str) -> DriveProfile {
        let Some(path) = self.path(drive) else { return DriveProfile::default() };
        let loaded = match fs::read_to_string(&path) {
            Err(_) if !path.exists() => return DriveProfile::default(),
            text => text.map_err(|error| error.to_string()).and_then(|text| parse(&text)),
        };
        loaded.unwrap_or_else(|why| {
            let written = fs::metadata(&path).and_then(|it| it.modified()).ok();
            if self.reported.lock().insert(path.clone(), written) != Some(written) {
                let (path, why) = (printable(&path), printable(&why));
                tracing::warn!(
                    "ignoring the profile {path}: {why}; remove it, and run `gpuferry tune --apply`"
                );
            }
            DriveProfile::default()
        })
    }

    /// The drives that have a file.
    pub fn stored(&self) -> Vec<String> {
        let entries = self.directory.iter().flat_map(fs::read_dir).flatten().flatten();
        let name = |file: fs::DirEntry| {
            Some(printable(file.file_name().to_str()?.strip_suffix(".toml")?).to_string())
        };
        let mut names = Vec::from_iter(entries.filter_map(name));
        names.sort();
        names
    }

    /// Replaces the sections that are given, keeps the others, and returns the file's path.
    pub fn save(&self, drive: &str, update: DriveProfile) -> Result<PathBuf> {
        let DriveProfile { tuned: mut update, copy_costs } = update;
        let no_directory = || invalid("the daemon has nowhere to keep profiles; set its profile_directory");
        let path = self.path(drive).ok_or_else(no_directory)?;
        if fs::read_to_string(&path).is_ok_and(|text| version_of(&text) > Some(FORMAT.into())) {
            return Err(invalid(format!("{} is from a newer release; remove it first", printable(&path))));
        }
        let DriveProfile { tuned: old, copy_costs: old_costs } = self.load(drive);
        // A tuning run that did not compare the routes keeps the route that is stored.
        if let Some((new, old)) =
            update.gpu.as_mut().zip(old.gpu).filter(|(new, _)| new.route() == Route::Auto)
        {
            new.route = old.route;
        }
        let (host, gpu) = (update.host.or(old.host).map(Into::into), update.gpu.or(old.gpu).map(Into::into));
        let copy = copy_costs.or(old_costs).map(Into::into);
        let version = if copy.is_some() { FORMAT } else { 1 };
        let text =
            toml::to_string(&Stored { version, host, gpu, copy }).map_err(|it| invalid(it.to_string()))?;
        parse(&text).map_err(invalid)?;
        replace(&path, &text).map_err(|error| {
            let remedy = "the daemon's profile_directory must be writable for it";
            Error::os(format!("cannot save {} ({remedy})", printable(&path)), error)
        })?;
        Ok(path)
    }
}

/// Replaces a file atomically. The modes are explicit because the daemon's umask is 0.
fn replace(path: &Path, text: &str) -> io::Result<()> {
    let directory = path.parent().unwrap_or(path);
    fs::DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
    let mut file =
        tempfile::Builder::new().permissions(fs::Permissions::from_mode(0o644)).tempfile_in(directory)?;
    file.write_all(text.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    fs::File::open(directory)?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the first release wrote it. Every later one must read it.
    const FORMAT_1: &str = "version = 1\n\n[gpu]\nblock_size = 8388608\nqueue_depth = 32\nparallelism = 2\n\
        single_submit = false\nsequential_requests = true\nroute = \"staged\"\n\
        read_bytes_per_second = 5\nwrite_bytes_per_second = 6\n";

    fn with_file(text: &str) -> (tempfile::TempDir, Profiles) {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("d.toml"), text).unwrap();
        let profiles = Profiles::new(Some(directory.path().into()));
        (directory, profiles)
    }

    #[test]
    fn saving_one_section_keeps_the_other() {
        let (_directory, profiles) = with_file(FORMAT_1);
        let gpu = profiles.load("d").tuned.gpu.unwrap();
        let tuning = gpu.tuning.unwrap();
        assert_eq!((gpu.route(), gpu.write_bytes_per_second), (Route::Staged, 6));
        assert_eq!(
            (tuning.block_size, tuning.parallelism, tuning.sequential_requests),
            (8 << 20, 2, Some(true))
        );
        let host = Some(Tuned { route: Route::Host.into(), ..gpu });
        let path = profiles
            .save("d", DriveProfile { tuned: Profile { host, gpu: None }, copy_costs: None })
            .unwrap();
        let tuned = Profile { host, gpu: Some(gpu) };
        assert_eq!(profiles.load("d"), DriveProfile { tuned, copy_costs: None });
        assert_eq!(version_of(&fs::read_to_string(&path).unwrap()), Some(1));

        let client = Some(CopySpeed { read_bytes_per_second: 3, write_bytes_per_second: 4, latency_ns: 5 });
        let copy_costs = Some(CopyCosts { context_ns: 1, import_ns: 2, client, staged: None, gds: None });
        profiles.save("d", DriveProfile { copy_costs, ..DriveProfile::default() }).unwrap();
        profiles.save("d", DriveProfile::default()).unwrap();
        assert_eq!(profiles.load("d"), DriveProfile { tuned, copy_costs });
        assert_eq!(version_of(&fs::read_to_string(&path).unwrap()), Some(2));
    }

    #[test]
    fn an_edited_file_is_read_or_its_mistake_is_named_with_its_line() {
        assert_eq!(parse(&FORMAT_1.replace("staged", "Staged")).unwrap(), parse(FORMAT_1).unwrap());
        assert!(parse(&FORMAT_1.replace("= 32", "= '32'")).unwrap_err().starts_with("line 5: "));
    }

    #[test]
    fn a_damaged_file_is_not_used_and_a_newer_one_is_not_overwritten() {
        for (old, new) in [("depth = 32", "depth = 9999"), ("staged", "fast"), ("[gpu]", "[gpu")] {
            assert_eq!(with_file(&FORMAT_1.replace(old, new)).1.load("d"), DriveProfile::default());
        }
        let (_directory, profiles) = with_file(&FORMAT_1.replace("version = 1", "version = 3"));
        assert_eq!(profiles.load("d"), DriveProfile::default());
        assert!(profiles.save("d", DriveProfile::default()).unwrap_err().message.contains("newer release"));
    }
}
