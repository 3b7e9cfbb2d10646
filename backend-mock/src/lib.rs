//! The mock backend of stream-core.
