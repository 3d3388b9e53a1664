//! What can be wrong with a line of a log, and what to do about it.

/// Why a line, or a value in it, is left out.
#[derive(Debug, thiserror::Error)]
pub enum Fault {
    #[error("no header names this row's columns")]
    NoHeader,
    #[error("these units do not tell which columns the log has")]
    OnlyUnits,
    #[error("this header is from nvidia-smi pmon, whose rows are processes")]
    Processes,
    #[error("'{0:.60}' is not a row")]
    NotRow(String),
    #[error("it has {cells} cells for {columns} columns")]
    Cells { cells: usize, columns: usize, is_given: bool },
    #[error("its entity runs into its first value")]
    Joined,
    #[error("'{0:.40}' is not a date or time in a known form")]
    Time(String),
    #[error("{column} is '{cell:.40}', which is not a plain number")]
    Number { column: String, cell: String },
    #[error("the log names over {0} entities")]
    Entities(usize),
}

impl Fault {
    /// The cause, and what to do about it in a saved log.
    pub fn with_remedy(&self) -> String {
        let remedy = match self {
            Self::NoHeader | Self::OnlyUnits | Self::Cells { is_given: true, .. } => {
                "name every column in order, as in --columns Time,gpu,pwr,sm or --columns Entity,SMACT"
            }
            Self::Processes => "record with nvidia-smi dmon",
            Self::NotRow(_) => "delete the line, or start it with #",
            Self::Cells { .. } => "give it a cell for each column, with - for a missing value",
            Self::Joined => "put a space between them",
            Self::Time(_) => "write it like 20260131 09:00:00, or as seconds since the epoch",
            Self::Number { .. } => {
                "write it like 1234.5, without separators for thousands, and save CSV with commas"
            }
            Self::Entities(_) => "split the log",
        };
        format!("{self}; {remedy}")
    }
}
