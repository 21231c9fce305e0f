//! Small files of the real formats, made here byte by byte, so that no test needs Python to have one.

use std::io::Write;

pub fn safetensors(version: u64) -> Vec<u8> {
    let header =
        br#"{"__metadata__":{"format":"pt"},"w":{"dtype":"U8","shape":[800],"data_offsets":[0,800]}}"#;
    [&(header.len() as u64).to_le_bytes()[..], header, &version.to_le_bytes().repeat(100)].concat()
}

pub fn zip(entries: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = rawzip::ZipArchiveWriter::new(Vec::new());
    for (name, bytes) in entries {
        let (mut entry, config) = archive.new_file(*name).start().unwrap();
        let mut writer = config.wrap(&mut entry);
        writer.write_all(bytes).unwrap();
        let (_, descriptor) = writer.finish().unwrap();
        entry.finish(descriptor).unwrap();
    }
    archive.finish().unwrap()
}

fn text(text: &str) -> Vec<u8> {
    [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat()
}

/// A pickled list of texts.
pub fn pickle(texts: &[&str]) -> Vec<u8> {
    [b"\x80\x02](".to_vec(), texts.iter().flat_map(|item| text(item)).collect(), b"e.".to_vec()].concat()
}

/// A dict of a step, these fields and two tensors, of which the first `stored` have their bytes.
pub fn torch_with(step: u64, fields: &[(&str, &str)], stored: usize) -> Vec<u8> {
    let mut pickle = [&b"\x80\x02}("[..], &text("global_step"), b"J", &(step as u32).to_le_bytes()].concat();
    pickle.extend(fields.iter().flat_map(|(key, value)| [text(key), text(value)].concat()));
    // The second tensor gets the word "storage" from the memo, and names its class as protocol 4 does.
    let first = [&text("storage")[..], b"q\x01ctorch\nFloatStorage\n"].concat();
    let second = [&b"h\x01"[..], &text("torch"), &text("FloatStorage"), b"\x93"].concat();
    for (key, storage) in [("0", first), ("1", second)] {
        let id = [&b"("[..], &storage, &text(key), &text("cpu"), b"K\x02tQ"].concat();
        pickle.extend([text(&format!("tensor{key}")), id].concat());
    }
    pickle.extend(b"u.");
    let tensor = step.to_le_bytes();
    let mut entries = vec![("model/data.pkl", &pickle[..])];
    entries.extend([("model/data/0", &tensor[..]), ("model/data/1", &tensor[..])].into_iter().take(stored));
    entries.push(("model/version", b"3\n"));
    zip(&entries)
}

pub fn torch(step: u64) -> Vec<u8> {
    torch_with(step, &[], 2)
}

/// Whole bytes that suit the name, and differ from step to step.
pub fn suited_to(name: &str, step: u64) -> Vec<u8> {
    match name.rsplit('.').next().unwrap() {
        "safetensors" => safetensors(step),
        "pt" | "pth" | "bin" | "ckpt" => torch(step),
        "zip" | "keras" => zip(&[("data", &step.to_le_bytes())]),
        "json" => format!(r#"{{"step": {step}, "loss": NaN}}"#).into(),
        "pkl" | "metadata" => pickle(&[&step.to_string()]),
        _ => format!("{name} of step {step}").into(),
    }
}

/// Bytes that no compression shrinks.
pub fn noise(seed: u64, size: usize) -> Vec<u8> {
    let mut bytes = vec![0; size];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Moves about that many in a hundred of the 16-bit values by a unit or two, as a step of RL does.
pub fn nudge(values: &[u8], seed: u64, percent: usize) -> Vec<u8> {
    let (mut bytes, mut random) = (values.to_vec(), fastrand::Rng::with_seed(seed));
    let words = bytes.as_chunks_mut().0;
    for _ in 0..words.len() * percent / 100 {
        let word = &mut words[random.usize(..words.len())];
        *word =
            u16::from_le_bytes(*word).wrapping_add_signed([-2, -1, 1, 2][random.usize(..4)]).to_le_bytes();
    }
    bytes
}

/// A safetensors file of these values, whose header is as long as `note` makes it.
pub fn tensors(note: &str, values: &[u8]) -> Vec<u8> {
    let (size, count) = (values.len(), values.len() / 2);
    let header = format!(
        r#"{{"__metadata__":{{"note":"{note}"}},"w":{{"dtype":"BF16","shape":[{count}],"data_offsets":[0,{size}]}}}}"#
    );
    [&(header.len() as u64).to_le_bytes()[..], header.as_bytes(), values].concat()
}
