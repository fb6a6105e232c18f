//! Dictionaries, and a module's use of INFO.

use crate::prepare_kvd_with_module;

#[test]
fn dictionary_iterates_in_order_while_keys_are_deleted() {
    prepare_kvd_with_module("info").start().connect().assert_transcript(
        "WORDS.ADD b ab '' d a b c => 6
         WORDS.LIST ^ x => keys:,a,ab,b,c,d,
         WORDS.LIST $ x => keys:d,c,b,ab,a,,
         WORDS.LIST > b => keys:c,d,
         WORDS.LIST >= aa => keys:ab,b,c,d,
         WORDS.LIST < ab => keys:a,,
         WORDS.LIST <= ab => keys:ab,a,,
         WORDS.LIST == c => keys:c,d,
         WORDS.LIST == cc => keys:
         WORDS.REMOVE ab c => 3
         WORDS.LIST ^ x => keys:,a,d,",
    );
}

#[test]
fn info_has_the_requested_sections_of_a_module() {
    let server = prepare_kvd_with_module("info").start();
    let mut client = server.connect();
    let details = "# words_details\r\nwords_note:x  role:forged\r\nwords_a_b:ratio=0.5,unit=kb\r\n";
    assert_eq!(client.call_text("INFO WORDS_details"), details);
    assert_eq!(client.call_text("INFO words"), format!("# words\r\nwords_count:0\r\n\r\n{details}"));
    for (sections, is_included) in [("", false), ("all", false), ("modules", true), ("everything", true)] {
        assert_eq!(
            client.call_text(&format!("INFO {sections}")).contains(details),
            is_included,
            "{sections}"
        );
    }
    client.assert_transcript(&format!(
        "WORDS.ADD a b => 2
         WORDS.FIELD words words_count => 2
         WORDS.FIELD server tcp_port => {}
         WORDS.FIELD server redis_mode => nil
         WORDS.FIELD memory tcp_port => nil",
        server.port()
    ));
}
