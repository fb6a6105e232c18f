//! The functions for list keys. A negative index counts from the back.

use kvd_storage::types::{EncodingLimits, End, List};
use libc::{EBADF, EDOM, EINVAL, ENOTSUP};

use super::handle::{KeyHandle, READ_MODE};
use super::{report_result, report_string};
use crate::prelude::*;

pub(crate) const SUBJECT: Subject = Subject {
    exports: exports! {
        "ListPush" => push_element,
        "ListPop" => pop_element,
        "ListGet" => get_element,
        "ListSet" => set_element,
        "ListInsert" => insert_element,
        "ListDelete" => delete_element,
    },
    ..Subject::EMPTY
};

fn decode_end(end: c_int) -> End {
    if end == 0 { End::Front } else { End::Back }
}

fn resolve_index(index: c_long, len: usize) -> Result<usize, c_int> {
    let index = if index < 0 { len.checked_add_signed(index as isize) } else { Some(index as usize) };
    index.filter(|&index| index < len).ok_or(EDOM)
}

extern "C" fn push_element(key: Option<&KeyHandle>, end: c_int, element: Option<&ModuleString>) -> c_int {
    let Some((key, element)) = key.zip(element) else { return fail_with(EINVAL) };
    report_result(
        key.edit(|list: &mut List, limits| (list.push(decode_end(end), element.as_bytes(), limits), true)),
    )
}

extern "C" fn pop_element(key: Option<&KeyHandle>, end: c_int) -> *mut ModuleString {
    report_string(key, |key| {
        let mut element = None;
        key.edit_existing(|list: &mut List, _| {
            (list.pop(decode_end(end), 1, |bytes| element = Some(OwnedString::new(bytes))), true)
        })?;
        element.ok_or(ENOTSUP)
    })
}

extern "C" fn get_element(key: Option<&KeyHandle>, index: c_long) -> *mut ModuleString {
    report_string(key, |key| {
        let get = |list: &List| match key.has_mode(READ_MODE) {
            true => Ok(OwnedString::new(&list.get(resolve_index(index, list.len())?).ok_or(EDOM)?)),
            false => Err(EBADF),
        };
        key.read(get).ok_or(ENOTSUP)?
    })
}

/// Applies `edit` to the existing element at `index`.
fn edit_element(
    key: Option<&KeyHandle>,
    index: c_long,
    edit: impl FnOnce(&mut List, usize, &EncodingLimits),
) -> c_int {
    let Some(key) = key else { return fail_with(EINVAL) };
    let result = key.edit_existing(|list: &mut List, limits| {
        let result = resolve_index(index, list.len()).map(|index| edit(list, index, limits));
        (result, result.is_ok())
    });
    report_result(result.flatten())
}

extern "C" fn set_element(key: Option<&KeyHandle>, index: c_long, element: Option<&ModuleString>) -> c_int {
    let Some(element) = element else { return fail_with(EINVAL) };
    edit_element(key, index, |list, index, limits| list.set(index, element.as_bytes(), limits))
}

extern "C" fn delete_element(key: Option<&KeyHandle>, index: c_long) -> c_int {
    edit_element(key, index, List::remove_at)
}

/// `index` is that of the new element in the resulting list.
extern "C" fn insert_element(
    key: Option<&KeyHandle>,
    index: c_long,
    element: Option<&ModuleString>,
) -> c_int {
    let Some((key, element)) = key.zip(element) else { return fail_with(EINVAL) };
    let result = key.edit(|list: &mut List, limits| {
        let index = resolve_index(index, list.len() + 1)
            .map_err(|errno| if list.is_empty() { ENOTSUP } else { errno });
        (index.map(|index| list.insert(index, element.as_bytes(), limits)), index.is_ok())
    });
    report_result(result.flatten())
}
