//! The variadic arguments of API functions: requests described by a format, and `printf` text.

use std::ffi::{VaList, c_char, c_int, c_longlong};

use kvd_resp::OwnedArgs;

use crate::ffi::{borrow_bytes, borrow_c_string, borrow_slice};
use crate::string::ModuleString;

/// The options of a call. The bits are those of `CallArgv`.
#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct FormatFlags(pub c_int);

impl FormatFlags {
    /// The letter of each flag in a format, in the order of the bits.
    const LETTERS: &[u8] = b"!AR30CSWEMDKX";

    /// Whether the flag with the format `letter` is set.
    #[inline]
    pub fn has(self, letter: u8) -> bool {
        Self::find_bit(letter).is_some_and(|bit| self.0 & bit != 0)
    }

    pub fn has_unknown_bits(self) -> bool {
        self.0 >> Self::LETTERS.len() != 0
    }

    #[inline]
    fn find_bit(letter: u8) -> Option<c_int> {
        Self::LETTERS.iter().position(|&other| other == letter).map(|index| 1 << index)
    }
}

/// Builds the request for the command `name`. Returns `None` if `format` has an unknown letter, or the request
/// is larger than [`OwnedArgs::MAX_BYTES`].
///
/// # Safety
///
/// `format` is a C string, and `arguments` has the values that it describes.
pub(crate) unsafe fn parse_format(
    name: &[u8],
    format: *const c_char,
    arguments: &mut VaList,
) -> Option<(OwnedArgs, FormatFlags)> {
    let mut request = OwnedArgs::with_capacity(128, 8);
    let mut flags = FormatFlags::default();
    let mut push =
        |arg: &[u8]| (request.byte_len() + arg.len() <= OwnedArgs::MAX_BYTES).then(|| request.push(arg));
    push(name)?;
    // SAFETY: the caller's guarantee. Each letter determines the types of the next arguments.
    unsafe {
        for &letter in borrow_c_string(format) {
            match letter {
                b'c' => push(borrow_c_string(arguments.next_arg()))?,
                b's' => push((*arguments.next_arg::<*const ModuleString>()).as_bytes())?,
                b'b' => push(borrow_bytes(arguments.next_arg(), arguments.next_arg()))?,
                b'l' => push(itoa::Buffer::new().format(arguments.next_arg::<c_longlong>()).as_bytes())?,
                b'v' => {
                    let strings: &[&ModuleString] = borrow_slice(arguments.next_arg(), arguments.next_arg());
                    strings.iter().try_for_each(|string| push(string.as_bytes()))?;
                }
                _ => flags.0 |= FormatFlags::find_bit(letter)?,
            }
        }
    }
    Some((request, flags))
}

unsafe extern "C" {
    fn vsnprintf(buffer: *mut c_char, capacity: usize, format: *const c_char, arguments: VaList) -> c_int;
}

/// Returns what `print` writes, given a buffer and its capacity. Like `snprintf`, it returns the full length.
pub(crate) fn collect_printed(mut print: impl FnMut(*mut c_char, usize) -> c_int) -> Vec<u8> {
    let mut text = vec![0; 256];
    loop {
        let len = usize::try_from(print(text.as_mut_ptr().cast(), text.len())).unwrap_or(0);
        if len < text.len() {
            text.truncate(len);
            return text;
        }
        text.resize(len + 1, 0);
    }
}

/// # Safety
///
/// `format` is a `printf` format, and `arguments` has the values that it describes.
pub(crate) unsafe fn format_text(format: *const c_char, arguments: VaList) -> Vec<u8> {
    // SAFETY: the caller's guarantee, and `buffer` has `capacity` bytes.
    collect_printed(|buffer, capacity| unsafe { vsnprintf(buffer, capacity, format, arguments.clone()) })
}
