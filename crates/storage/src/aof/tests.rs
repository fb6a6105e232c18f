use std::io::Cursor;

use kvd_resp::encode_request;

use super::*;

fn encode_set(number: usize) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_request(&mut bytes, ["SET", &format!("key{number}"), &"v".repeat(number * 37 % 300)]);
    bytes
}

const SELECT: &[u8] = b"*2\r\n$6\r\nSELECT\r\n$1\r\n0\r\n";
const MULTI: &[u8] = b"*1\r\n$5\r\nMULTI\r\n";
const EXEC: &[u8] = b"*1\r\n$4\r\nEXEC\r\n";

#[derive(Default)]
struct AofBuilder {
    file: Vec<u8>,
    synced_len: usize,
    stream: Vec<u8>,
    /// The end of each unit, in the file and in the stream.
    unit_ends: Vec<(usize, usize)>,
}

impl AofBuilder {
    /// Builds spans of three units each, one of them a transaction. Spans after `synced_span_count` are not
    /// synced.
    fn new(span_count: usize, synced_span_count: usize) -> Self {
        let mut aof = Self::default();
        aof.write_annotation(Annotation::Position(StreamPosition {
            replication_id: "a".repeat(40),
            offset: 1000,
            previous: None,
            continuity_id: 7,
        }));
        for span in 0..span_count {
            if span <= synced_span_count {
                aof.synced_len = aof.file.len();
            }
            let units = [
                encode_set(span),
                [MULTI, &encode_set(span + 1), &encode_set(span + 2), EXEC].concat(),
                encode_set(span + 3),
            ];
            aof.write_annotation(Annotation::Span(Span::from_bytes(&units.concat(), SpanKind::Stream)));
            for unit in units {
                aof.file.extend_from_slice(&unit);
                aof.stream.extend_from_slice(&unit);
                aof.unit_ends.push((aof.file.len(), aof.stream.len()));
            }
        }
        aof
    }

    fn write_annotation(&mut self, annotation: Annotation) {
        let offset = self.file.len();
        AnnotationLine {
            annotation,
            unsynced_bytes: (offset - self.synced_len) as u64,
            stamp: Some(Stamp::at(1 << 50)),
        }
        .write(offset as u64, &mut self.file);
    }

    fn slice_stream_before(&self, offset: usize) -> &[u8] {
        &self.stream[..self.unit_ends.iter().rfind(|end| end.0 <= offset).map_or(0, |end| end.1)]
    }
}

fn read_all(file: &[u8]) -> Result<(Vec<u8>, EndState), ReadError> {
    let mut reader = Reader::new(Cursor::new(file), 0)?;
    let mut commands = Vec::new();
    while let Some(batch) = reader.next_batch()? {
        commands.extend_from_slice(batch.bytes);
    }
    Ok((commands, reader.into_end_state()))
}

/// Also checks that the repaired file is valid and has the same commands.
fn read_torn(file: &[u8]) -> (Vec<u8>, EndState) {
    let (commands, end_state) = read_all(file).unwrap();
    let mut repaired = file.to_vec();
    if let Some(torn_tail) = &end_state.torn_tail {
        repaired.truncate(torn_tail.offset as usize);
        if let Some((offset, line)) = &torn_tail.replacement_line {
            repaired[*offset as usize..][..line.len()].copy_from_slice(line);
        }
    }
    assert_eq!(
        read_all(&repaired).unwrap(),
        (commands.clone(), EndState { torn_tail: None, ..end_state.clone() })
    );
    (commands, end_state)
}

#[test]
fn truncated_or_zeroed_file_keeps_complete_units_and_stream_position() {
    let aof = AofBuilder::new(3, 3);
    for len in 100..=aof.file.len() {
        for zero_count in [0, 700] {
            let (commands, end_state) = read_torn(&[&aof.file[..len], &vec![0; zero_count]].concat());
            assert_eq!(commands, aof.slice_stream_before(len), "{len} {zero_count}");
            assert_eq!(end_state.stream_position.unwrap().offset, 1000 + commands.len() as u64);
        }
    }
}

#[test]
fn zeroed_sector_is_a_torn_tail_only_if_it_was_not_synced() {
    let aof = AofBuilder::new(12, 6);
    for sector in 1..aof.file.len() / 512 {
        let mut file = aof.file.clone();
        let mut start = sector * 512;
        if (start..start + 512).contains(&aof.synced_len) {
            start = aof.synced_len;
        }
        file[start..(sector + 1) * 512].fill(0);
        if start >= aof.synced_len {
            assert_eq!(read_torn(&file).0, aof.slice_stream_before(start));
        } else {
            assert!(
                matches!(read_all(&file), Err(ReadError::Corrupt { offset, .. }) if offset <= start as u64)
            );
        }
    }
}

#[test]
fn bit_flip_is_detected_or_leaves_commands_unchanged() {
    let aof = AofBuilder::new(2, 0);
    for bit in 0..aof.file.len() * 8 {
        let mut file = aof.file.clone();
        file[bit / 8] ^= 1 << (bit % 8);
        match read_all(&file) {
            Ok((commands, _)) => assert_eq!(commands, aof.stream, "{bit}"),
            Err(ReadError::Corrupt { offset, .. }) => assert!(offset as usize <= bit / 8),
            Err(error) => panic!("{error}"),
        }
    }
}

#[test]
fn commands_appended_by_redis_are_read_and_reset_the_stream_position() {
    let aof = AofBuilder::new(2, 2);
    for command_count in [1, 20] {
        let commands = [SELECT, MULTI, &(0..command_count).flat_map(encode_set).collect::<Vec<_>>()].concat();
        for &(end, stream_end) in &aof.unit_ends {
            let file = [&aof.file[..end], &commands, b"#TS:1\r\n", EXEC].concat();
            let (parsed_commands, end_state) = read_torn(&file);
            assert_eq!(
                (parsed_commands, end_state.stream_position),
                ([&aof.stream[..stream_end], &commands, EXEC].concat(), None)
            );
        }
    }
}

#[test]
fn plain_file_may_be_truncated_but_not_malformed() {
    let file = [&encode_set(1), MULTI, &encode_set(2), EXEC].concat();
    for len in encode_set(1).len()..file.len() {
        assert_eq!(read_torn(&file[..len]).0, encode_set(1));
    }
    let error = read_all(&[&encode_set(1)[..], b"!!!", &encode_set(2)].concat()).unwrap_err();
    std::assert_matches!(error, ReadError::Corrupt { offset, .. } if offset == encode_set(1).len() as u64);
}

#[test]
fn file_is_closed_only_if_it_ends_with_the_closed_annotation() {
    let mut aof = AofBuilder::new(1, 1);
    aof.write_annotation(Annotation::Closed);
    assert!(read_all(&aof.file).unwrap().1.is_closed);
    assert!(!read_all(&[&aof.file, SELECT].concat()).unwrap().1.is_closed);
    aof.write_annotation(Annotation::Discontinuity);
    assert_eq!(read_all(&aof.file).unwrap().1, EndState { has_discontinuity: true, ..EndState::default() });
}

#[test]
fn manifest_round_trips_and_errors_report_the_line_number() {
    let text =
        "file \"a b.rdb\" seq 2 type b\r\n# note\nfile old seq 1 type h\nseq 3 file c type i startoffset 9\n";
    let manifest = Manifest::parse(text).unwrap();
    assert_eq!(manifest.resolve_paths(Path::new("d")), [Path::new("d/a b.rdb"), Path::new("d/c")]);
    assert_eq!(
        Manifest::parse(&manifest.to_text()).unwrap(),
        Manifest { history_files: Vec::new(), ..manifest }
    );
    for (line, expected_error) in [
        ("file ../x seq 4 type i", ManifestLineError::NameIsPath("../x".into())),
        ("file x seq 3 type i", ManifestLineError::OutOfOrder("x".into())),
        ("file x seq 1 type b", ManifestLineError::DuplicateBase("x".into())),
        ("file c seq 4 type i", ManifestLineError::DuplicateFile("c".into())),
        ("file x seq -4 type i", ManifestLineError::InvalidSequence("-4".into())),
        ("file x seq 4 type z", ManifestLineError::InvalidType("z".into())),
        ("file x", ManifestLineError::MissingKey("seq")),
        ("# kvd log format 2", ManifestLineError::UnsupportedFormat("2".into())),
    ] {
        std::assert_matches!(
            Manifest::parse(&format!("{text}{line}")),
            Err(ManifestError::Line(5, error)) if error == expected_error
        );
    }
}
