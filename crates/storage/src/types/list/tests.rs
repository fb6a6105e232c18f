use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

fn build_element_strategy() -> impl Strategy<Value = Vec<u8>> {
    prop_oneof![
        4 => (0..3u8, 0..4usize).prop_map(|(byte, len)| vec![b'a' + byte; len]),
        3 => (any::<i64>(), 0..64u32).prop_map(|(bits, shift)| (bits >> shift).to_string().into_bytes()),
        2 => (244..258usize).prop_map(|len| vec![0xff; len]),
        1 => (0..10_000usize).prop_map(|len| vec![b'x'; len]),
    ]
}

fn collect_elements(elements: ListIter) -> Vec<Vec<u8>> {
    elements.map(|element| element.to_vec()).collect()
}

proptest! {
    #![proptest_config(crate::build_proptest_config())]

    #[test]
    fn list_matches_a_vector(
        max_list_size in prop::sample::select(vec![-2, -1, 0, 3, 128]),
        steps in vec((0..9u8, any::<bool>(), 0..1000usize, build_element_strategy()), 0..120),
    ) {
        let limits = EncodingLimits { max_list_size, ..EncodingLimits::default() };
        let mut list = List::empty(b"key");
        let mut model = Vec::<Vec<u8>>::new();
        for (step, is_front, number, element) in steps {
            let cloned = (number % 4 == 0).then(|| (list.clone(), model.clone()));
            let end = if is_front { End::Front } else { End::Back };
            let len = model.len();
            let to_list_index = |steps: usize, len: usize| if is_front { steps } else { len - 1 - steps };
            let matching_indexes: Vec<_> =
                (0..len).map(|steps| to_list_index(steps, len)).filter(|&index| model[index] == element).collect();
            prop_assert!(list.find_positions(&element, end, usize::MAX).eq(matching_indexes.iter().copied()));
            match step {
                0..3 => for _ in 0..=number % 24 {
                    list.push(end, &element, &limits);
                    model.insert(to_list_index(0, model.len() + 1), element.clone());
                },
                3 | 4 => {
                    let element_count = number % 15;
                    let expected: Vec<_> =
                        (0..element_count.min(len)).map(|_| model.remove(to_list_index(0, model.len()))).collect();
                    if step == 3 {
                        let mut popped = Vec::new();
                        list.pop(end, element_count, |element| popped.push(element.to_vec()));
                        prop_assert_eq!(popped, expected);
                    } else {
                        list.discard(end, element_count);
                    }
                }
                5 if len > 0 => {
                    list.set(number % len, &element, &limits);
                    model[number % len] = element;
                }
                6 => {
                    let mut removed_indexes: Vec<_> = matching_indexes.into_iter().take(1 + number % 20).collect();
                    prop_assert_eq!(list.remove(&element, end, 1 + number % 20, &limits), removed_indexes.len());
                    removed_indexes.sort_unstable();
                    removed_indexes.into_iter().rev().for_each(|index| _ = model.remove(index));
                }
                _ => {
                    list.insert(number % (len + 1), &element, &limits);
                    model.insert(number % (len + 1), element);
                }
            }
            prop_assert_eq!((list.len(), &collect_elements(list.iter())), (model.len(), &model));
            let skip_count = number % (model.len() + 2);
            prop_assert!(collect_elements(list.iter_from(End::Back, skip_count)).iter().eq(model.iter().rev().skip(skip_count)));
            prop_assert_eq!(list.get(skip_count).map(|element| element.to_vec()), model.get(skip_count).cloned());
            if let Some((list, model)) = cloned {
                prop_assert_eq!(collect_elements(list.iter()), model);
            }
        }
    }
}

#[test]
fn memory_usage_is_proportional_to_the_contents() {
    let limits = EncodingLimits::default();
    let elements = (0..50_000).map(|index| if index % 100 == 0 { "non-filler" } else { "0123456789" });
    let mut list = List::empty(b"key");
    elements.for_each(|element| list.push(End::Back, element.as_bytes(), &limits));
    assert!(list.0.memory_usage(usize::MAX) < 50_000 * 23 / 2);
    list.remove(b"0123456789", End::Front, usize::MAX, &limits);
    assert!(list.0.memory_usage(usize::MAX) < 500 * 11 * 2);
    list.discard(End::Back, 497);
    assert_eq!(list.0.memory_usage(usize::MAX), 46);
}
