//! Copying bytes to memory that is not in the processor's caches.

/// Copies `from` into `to`, which is as long, with stores that bypass the caches. An ordinary store
/// first reads its cache line from memory, which makes a large download take over twice as long.
#[cfg(target_arch = "x86_64")]
pub(crate) fn copy_past_caches(from: &[u8], to: &mut [u8]) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    assert_eq!(from.len(), to.len());
    let (head, words, tail) = bytemuck::pod_align_to_mut::<u8, __m128i>(to);
    let (from_head, rest) = from.split_at(head.len());
    let (from_words, from_tail) = rest.as_chunks::<16>();
    head.copy_from_slice(from_head);
    // SAFETY: every x86-64 processor has these instructions, and each word is aligned and ours to
    // write. The fence comes before any other access to the words.
    unsafe {
        for (word, bytes) in words.iter_mut().zip(from_words) {
            _mm_stream_si128(word, bytemuck::cast(*bytes));
        }
        _mm_sfence();
    }
    tail.copy_from_slice(from_tail);
}

#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn copy_past_caches(from: &[u8], to: &mut [u8]) {
    to.copy_from_slice(from);
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_length_and_alignment_is_copied_and_nothing_else() {
        let from: Vec<u8> = (1..=80).collect();
        for (start, len) in (0..17).flat_map(|start| (0..60).map(move |len| (start, len))) {
            let (mut to, mut expected) = ([0; 80], [0; 80]);
            super::copy_past_caches(&from[3..][..len], &mut to[start..][..len]);
            expected[start..][..len].copy_from_slice(&from[3..][..len]);
            assert_eq!(to, expected);
        }
    }
}
