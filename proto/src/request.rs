//! `AttachRequest`, implemented without the generator so that decoding is bounded. An empty command is two
//! bytes on the wire and hundreds in memory, so the generated code would turn one message into gigabytes.

use prost::{
    DecodeError, Message,
    bytes::{Buf, BufMut},
    encoding::{DecodeContext, WireType, message, skip_field},
};

use crate::Command;

/// The maximum number of commands in one request.
pub const MOST_COMMANDS: usize = 8192;

const COMMANDS: u32 = 1;

/// One batch of commands.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct AttachRequest {
    /// Decoding keeps at most one more than [`MOST_COMMANDS`]: enough to show that there were too many.
    pub commands: Vec<Command>,
}

impl Message for AttachRequest {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        message::encode_repeated(COMMANDS, &self.commands, buffer);
    }

    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        if tag == COMMANDS && self.commands.len() <= MOST_COMMANDS {
            message::merge_repeated(wire_type, &mut self.commands, buffer, context)
        } else {
            skip_field(wire_type, tag, buffer, context)
        }
    }

    fn encoded_len(&self) -> usize {
        message::encoded_len_repeated(COMMANDS, &self.commands)
    }

    fn clear(&mut self) {
        self.commands.clear();
    }
}
