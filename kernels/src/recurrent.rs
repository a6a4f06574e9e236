//! What recurrent layers keep of a sequence: a state of fixed size, in place of keys and values.

/// The tokens that a convolution sees. A shorter one has weights of zero for the oldest.
pub const CONVOLUTION_TAPS: usize = 4;

/// The size of a sequence's state. Each layer has the last inputs of its convolution, and for each head a
/// matrix of `key_dim` by `value_dim`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct StateShape {
    pub layers: usize,
    /// The width of the convolution.
    pub channels: usize,
    /// Zero where a layer is only a convolution.
    pub heads: usize,
    /// The heads of queries and keys, each of which serves as many of the `heads`.
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl StateShape {
    /// The values that one layer's convolution remembers.
    pub(crate) fn history_len(self) -> usize {
        (CONVOLUTION_TAPS - 1) * self.channels
    }

    /// The width of all queries in a row, and of all keys.
    pub fn keys_width(self) -> usize {
        self.key_heads * self.key_dim
    }

    pub fn values_width(self) -> usize {
        self.heads * self.value_dim
    }

    pub fn bytes(self) -> usize {
        self.layers * (self.history_len() + self.values_width() * self.key_dim) * size_of::<f32>()
    }
}

/// How a head's matrix takes in a token.
///
/// The token's step is `softplus(gate + bias)`. The matrix first decays by `exp(rate * step)`, and then gains
/// the product of the key and an update. The output is the query times the matrix, plus `skip` times the value.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recurrence {
    /// With the delta rule, the update is the value less what the matrix already holds for the key, times the
    /// sigmoid of a second gate. Without it, as in Mamba-2, the update is the value times the step.
    pub delta_rule: bool,
    /// Whether the heads take the key heads in turns. Otherwise neighbouring heads share one.
    pub keys_in_turns: bool,
}
