//! Gathers everything that is wrong with a command line, so that one correction is enough.

use std::{ffi::OsString, fmt};

use clap::error::{ContextKind, ErrorKind};
use gpuferry_os::{size, text::printable};

#[derive(Debug, Default)]
pub struct Problems(pub Vec<String>);

/// Gives a flag the spelling with dashes beside the one with underscores, and leaves a negative
/// number for its own check to refuse.
pub fn lenient(flag: clap::Arg) -> clap::Arg {
    let dashed = flag.get_long().filter(|name| name.contains('_')).map(|name| name.replace('_', "-"));
    let takes_value = flag.get_action().takes_values();
    flag.aliases(dashed).allow_negative_numbers(takes_value)
}

impl Problems {
    /// Parses a command line. For `bench` and `tune`, an unknown flag is noted and passed over.
    pub fn parse<T: clap::Parser>(&mut self, mut words: Vec<OsString>) -> Result<T, clap::Error> {
        let top = T::command().ignore_errors(true).try_get_matches_from(&words).unwrap_or_default();
        let gathers = matches!(top.subcommand_name(), Some("bench" | "tune"));
        loop {
            let error = match T::try_parse_from(&words) {
                Err(error) if gathers && error.kind() == ErrorKind::UnknownArgument => error,
                result => return result,
            };
            let unknown = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
            let is_it = |word: &OsString| word.to_string_lossy().split('=').next() == Some(&unknown);
            let Some(at) = words.iter().rposition(is_it) else { return Err(error) };
            let is_value =
                |word: &&OsString| unknown.starts_with('-') && !word.as_encoded_bytes().starts_with(b"-");
            let values = words[at + 1..].iter().take_while(is_value).count();
            words.drain(at..=at + values);
            let remedy = error
                .get(ContextKind::SuggestedArg)
                .map_or("see --help".into(), |it| format!("the nearest is {it}"));
            self.add(format!("{} is not a known argument; {remedy}", printable(&unknown)));
        }
    }

    pub fn add(&mut self, problem: impl Into<String>) {
        let problem = problem.into();
        if !self.0.contains(&problem) {
            self.0.push(problem);
        }
    }

    /// A flag's value, if it was given and is good.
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

    pub fn number(&mut self, flag: &str, text: Option<&str>, least: u32, most: u32) -> Option<u32> {
        self.value(flag, text, |text| {
            let range =
                if most == u32::MAX { format!("{least} or more") } else { format!("from {least} to {most}") };
            text.trim()
                .parse()
                .ok()
                .filter(|it| (least..=most).contains(it))
                .ok_or(format!("expected a whole number, {range}"))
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

impl std::error::Error for Problems {}
