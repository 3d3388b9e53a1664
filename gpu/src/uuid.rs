//! A GPU's identity across processes.

use std::{fmt, str::FromStr};

/// A GPU's UUID, or that of a MIG instance. It prints as `nvidia-smi` prints a GPU's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Uuid(pub(crate) u128);

impl fmt::Display for Uuid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let hex = format!("{:032x}", self.0);
        write!(f, "GPU-{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
    }
}

impl FromStr for Uuid {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.to_ascii_lowercase();
        let hex =
            lower.strip_prefix("gpu-").or(lower.strip_prefix("mig-")).unwrap_or(&lower).replace('-', "");
        match u128::from_str_radix(&hex, 16) {
            Ok(value) if hex.len() == 32 && !hex.starts_with('+') => Ok(Self(value)),
            _ => Err("expected host, a GPU's number, or its UUID as `nvidia-smi -L` prints it".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn uuids_parse_as_people_paste_them() {
        let text = "GPU-0a1b2c3d-0000-4444-8888-0123456789ab";
        for form in [text.to_owned(), text.to_uppercase(), text[4..].to_owned(), text.replace("GPU", "MIG")] {
            assert_eq!(form.parse::<Uuid>().unwrap().to_string(), text);
        }
        for bad in ["", "GPU-0a1b", "7", &"é".repeat(16)] {
            assert!(bad.parse::<Uuid>().is_err());
        }
    }
}
