//! Collects every error in a command line, so that the user can fix them all at once.

use std::{ffi::OsString, fmt, time::Duration};

use clap::error::{ContextKind, ErrorKind};
use gpuferry_os::{size, text::printable};

#[derive(Debug, Default, thiserror::Error)]
pub struct Problems(pub Vec<String>);

/// Accepts a flag with dashes as well as underscores. A value that starts with a dash is passed on to the
/// flag's own check, instead of being taken for another flag.
pub fn lenient(flag: clap::Arg) -> clap::Arg {
    let dashed = flag.get_long().filter(|name| name.contains('_')).map(|name| name.replace('_', "-"));
    let takes_one = matches!(flag.get_action(), clap::ArgAction::Set);
    flag.aliases(dashed).allow_hyphen_values(takes_one)
}

/// Parses a number of seconds, or a duration with a unit.
pub fn duration(text: &str) -> Result<Duration, String> {
    let with_unit = || text.trim().parse::<jiff::SignedDuration>().ok()?.try_into().ok();
    let time =
        text.trim().parse().map_or_else(|_| with_unit(), |seconds| Duration::try_from_secs_f64(seconds).ok());
    time.filter(|it| !it.is_zero() && it.as_secs() < 1 << 32)
        .ok_or("expected a time above 0, such as 2, 1.5s or 100ms".into())
}

impl Problems {
    /// Parses a command line. For `bench` and `tune`, an argument that does not parse is recorded and
    /// skipped.
    pub fn parse<T: clap::Parser>(&mut self, mut words: Vec<OsString>) -> Result<T, clap::Error> {
        let top = T::command().ignore_errors(true).try_get_matches_from(&words).unwrap_or_default();
        let gathers = matches!(top.subcommand_name(), Some("bench" | "tune"));
        loop {
            let kinds = [ErrorKind::UnknownArgument, ErrorKind::InvalidValue, ErrorKind::TooManyValues];
            let error = match T::try_parse_from(&words) {
                Err(error) if gathers && kinds.contains(&error.kind()) => error,
                result => return result,
            };
            let named = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
            let wrong = named.split(" <").next().unwrap_or_default();
            // Find the offending word: the line up to and including it fails with the same kind of error.
            let fails = |&at: &usize| {
                words[at].to_string_lossy().split('=').next() == Some(wrong)
                    && T::try_parse_from(&words[..=at]).is_err_and(|it| it.kind() == error.kind())
            };
            let mut found = (0..words.len()).filter(fails);
            let at = if error.kind() == ErrorKind::InvalidValue { found.next_back() } else { found.next() };
            let Some(at) = at else { return Err(error) };
            let is_value =
                |word: &&OsString| wrong.starts_with('-') && !word.as_encoded_bytes().starts_with(b"-");
            let values = words[at + 1..].iter().take_while(is_value).count();
            words.drain(at..=at + values);
            let why = match (error.kind(), error.get(ContextKind::SuggestedArg)) {
                (ErrorKind::InvalidValue, _) => "needs a value".into(),
                (ErrorKind::TooManyValues, _) => "takes no value".into(),
                (_, Some(nearest)) => format!("is not a known argument; the nearest is {nearest}"),
                (_, None) => "is not a known argument; see --help".into(),
            };
            self.add(format!("{} {why}", printable(wrong)));
        }
    }

    pub fn add(&mut self, problem: impl Into<String>) {
        let problem = problem.into();
        if !self.0.contains(&problem) {
            self.0.push(problem);
        }
    }

    /// A flag's value, if it was given and is valid. An invalid one is recorded as a problem.
    pub fn value<T>(
        &mut self,
        flag: &str,
        text: Option<&str>,
        parse: impl FnOnce(&str) -> Result<T, String>,
    ) -> Option<T> {
        let text = text?;
        parse(text).map_err(|why| self.add(format!("--{flag} '{}': {why}", printable(text)))).ok()
    }

    pub fn size(&mut self, flag: &str, text: Option<&str>) -> Option<u64> {
        self.value(flag, text, |text| {
            Some(size::parse(text)?).filter(|&it| it > 0).ok_or("it must be at least 1".into())
        })
    }

    pub fn number(&mut self, flag: &str, text: Option<&str>, min: u32, max: u32) -> Option<u32> {
        self.value(flag, text, |text| {
            let range =
                if max == u32::MAX { format!("{min} or more") } else { format!("from {min} to {max}") };
            let number = text.trim().parse().ok().filter(|it| (min..=max).contains(it));
            number.ok_or(format!("expected a whole number, {range}"))
        })
    }

    pub fn finish(self) -> Result<(), Self> {
        if self.0.is_empty() { Ok(()) } else { Err(self) }
    }
}

impl fmt::Display for Problems {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0[..] {
            [only] => f.write_str(only),
            all => {
                write!(f, "{} problems with the arguments:", all.len())?;
                all.iter().try_for_each(|problem| write!(f, "\n  {problem}"))
            }
        }
    }
}
