use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

#[derive(Debug, Clone, PartialEq)]
pub struct TestLargeValue(u8);

impl LargeValue for TestLargeValue {
    fn drop_cost(&self) -> usize {
        1
    }

    fn memory_usage(&self, _: usize) -> usize {
        0
    }
}

proptest! {
    #![proptest_config(crate::build_proptest_config())]

    #[test]
    fn entry_matches_a_model_of_its_fields(
        key in vec(any::<u8>(), 0..400),
        steps in vec((0..6u8, any::<u8>(), any::<u8>(), prop_oneof![9 => vec(any::<u8>(), 0..300), 1 => Just(vec![7; 8000])]), 0..40),
    ) {
        let mut entry = Entry::new(Kind::Hash, &key, b"");
        let (mut value, mut expiry): (Result<Vec<u8>, TestLargeValue>, _) = (Ok(Vec::new()), None);
        for (step, a, b, bytes) in steps {
            let cloned = entry.clone();
            let cloned_value = value.clone();
            match (step, &mut value) {
                (0, _) => {
                    expiry = (a % 2 == 0).then_some(u64::from(b) << 40);
                    entry.set_expiry(expiry);
                }
                (1, _) => {
                    entry.set_large(TestLargeValue(a));
                    value = Err(TestLargeValue(a));
                }
                (2, _) => {
                    entry.set_packed(&bytes);
                    value = Ok(bytes);
                }
                (3, _) => entry = entry.with_key(b"other").with_key(&key),
                (_, Ok(packed)) => {
                    let start = usize::from(a).min(packed.len());
                    let range = start..(start + usize::from(b)).min(packed.len());
                    entry.splice(range.clone(), bytes.len()).copy_from_slice(&bytes);
                    packed.splice(range, bytes);
                }
                (_, Err(large)) => (large.0, entry.large_mut::<TestLargeValue>().unwrap().0) = (a, a),
            }
            prop_assert_eq!((entry.kind(), entry.key(), entry.expiry()), (Kind::Hash, &key[..], expiry));
            for (entry, value) in [(&entry, &value), (&cloned, &cloned_value)] {
                prop_assert_eq!((entry.packed(), entry.large()), (value.as_deref().ok(), value.as_ref().err()));
            }
        }
    }
}

#[test]
fn no_evict_flag_preserves_the_key_expiry_and_value() {
    for key_len in [0, 1, 254, 255, 256, 70_000] {
        for (expiry, payload_len) in [(None, 0), (Some(7), 3), (None, 300)] {
            let key = vec![b'k'; key_len];
            let payload = vec![b'v'; payload_len];
            let mut entry = Entry::with_expiry(Kind::String, &key, &payload, expiry);
            let initial_size = entry.size();
            assert!(!entry.is_no_evict());
            for is_no_evict in [true, true, false, false] {
                entry.set_no_evict(is_no_evict);
                for entry in [&entry, &entry.clone(), &entry.with_key(&key)] {
                    assert_eq!((entry.is_no_evict(), entry.expiry()), (is_no_evict, expiry));
                    assert!(entry.key() == key && entry.packed() == Some(&payload[..]));
                }
            }
            assert_eq!(entry.size(), initial_size);
        }
    }
}
