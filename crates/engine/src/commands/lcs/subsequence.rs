//! The longest common subsequence of two strings, computed on 64 cells of the dynamic-programming table at a
//! time.
//!
//! Along a row of that table the length grows by one or not at all, so a row is kept as a bit per
//! column, clear where it grows. One addition gets the next row from it (Allison and Dix; Hyyrö).

/// A contiguous run of bytes that both strings have.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CommonRun {
    pub starts: [usize; 2],
    pub len: usize,
}

/// Calls `visit` with each row: one for every byte of `a`, with a bit for every byte of `b`. Returns the
/// length of the subsequence.
fn for_each_row(a: &[u8], b: &[u8], mut visit: impl FnMut(&[u64])) -> usize {
    let words_per_row = b.len().div_ceil(64);
    // Where each byte that `a` uses occurs in `b`. The bytes that it does not use share the first mask.
    let mut mask_starts = [0; 256];
    let mut end = words_per_row;
    for &byte in a {
        if mask_starts[usize::from(byte)] == 0 {
            mask_starts[usize::from(byte)] = end;
            end += words_per_row;
        }
    }
    let mut masks = vec![0u64; end];
    for (column, &byte) in b.iter().enumerate() {
        masks[mask_starts[usize::from(byte)] + column / 64] |= 1 << (column % 64);
    }

    let mut row = vec![u64::MAX; words_per_row];
    for &byte in a {
        let mut carry = 0;
        for (word, mask) in row.iter_mut().zip(&masks[mask_starts[usize::from(byte)]..]) {
            let sum = u128::from(*word) + u128::from(*word & mask) + carry;
            *word = sum as u64 | *word & !mask;
            carry = sum >> 64;
        }
        visit(&row);
    }
    row.iter().map(|word| word.count_zeros() as usize).sum()
}

pub fn compute_length(a: &[u8], b: &[u8]) -> usize {
    for_each_row(a, b, |_| {})
}

/// Returns the runs of the subsequence, from the last to the first. Among subsequences of equal length it
/// selects the same one as Redis.
pub fn find_matches(a: &[u8], b: &[u8]) -> Vec<CommonRun> {
    let words_per_row = b.len().div_ceil(64);
    let mut rows = Vec::with_capacity(a.len() * words_per_row);
    for_each_row(a, b, |row| rows.extend_from_slice(row));

    let mut matches: Vec<CommonRun> = Vec::new();
    let mut ends = [a.len(), b.len()];
    while let [Some(row), Some(column)] = ends.map(|end| end.checked_sub(1)) {
        if a[row] == b[column] {
            match matches.last_mut() {
                Some(last) if last.starts == ends => {
                    *last = CommonRun { starts: [row, column], len: last.len + 1 }
                }
                _ => matches.push(CommonRun { starts: [row, column], len: 1 }),
            }
            ends = [row, column];
        } else if rows[row * words_per_row + column / 64] >> (column % 64) & 1 == 0 {
            ends[0] = row;
        } else {
            ends[1] = column;
        }
    }
    matches
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn compute_length_naively(a: &[u8], b: &[u8]) -> usize {
        let mut table = vec![vec![0; b.len() + 1]; a.len() + 1];
        for (i, j) in (0..a.len()).flat_map(|i| (0..b.len()).map(move |j| (i, j))) {
            table[i + 1][j + 1] =
                if a[i] == b[j] { table[i][j] + 1 } else { table[i][j + 1].max(table[i + 1][j]) };
        }
        table[a.len()][b.len()]
    }

    #[test]
    fn matches_naive_longest_common_subsequence() {
        let mut rng = kvd_storage::Prng::seed_from_u64(1);
        for _ in 0..100 {
            let alphabet_size = rng.random_range(1..20);
            let [a, b]: [Vec<u8>; 2] = [(); 2].map(|()| {
                (0..rng.random_range(0..200)).map(|_| rng.random_range(0..alphabet_size)).collect()
            });
            let expected = compute_length_naively(&a, &b);
            let matches = find_matches(&a, &b);
            assert_eq!(compute_length(&a, &b), expected);
            assert_eq!(matches.iter().map(|common_run| common_run.len).sum::<usize>(), expected);
            for CommonRun { starts: [i, j], len } in matches {
                assert_eq!(a[i..i + len], b[j..j + len]);
            }
        }
    }
}
