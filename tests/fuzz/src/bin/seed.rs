//! Writes well-formed inputs for each target into the folder that it is given, for the fuzzer to start from.

use std::{env, fs, io, io::Write, path::PathBuf};

use fairing_fuzz::remoting::{
    Command, Encoding, frame,
    stored::{INNER_BATCH, NEEDS_UNWRAPPING, Record},
};
// Defines the coverage hooks, which this program is built with like the others.
use libfuzzer_sys as _;

const PROPERTIES: &[u8] = b"TAGS\x01tag\x02UNIQ_KEY\x01id\x02";
const BODIES: [&str; 7] = [
    r#"{"brokerDatas":[{"brokerAddrs":{0:"a:1",1:"b:1"},"brokerName":"b","cluster":"c"}],
        "queueDatas":[{"brokerName":"b","perm":6,"readQueueNums":4,"writeQueueNums":4}]}"#,
    r#"{"brokerAddrTable":{"b":{"brokerAddrs":{0:"a:1"}}},"clusterAddrTable":{"c":["b"]}}"#,
    r#"{"offsetTable":{{"brokerName":"b","queueId":0,"topic":"t\"\u00e9"}:-1.5e3},"x":[null,true]}"#,
    r#"{"connectionSet":[{"clientId":"c"}],"messageModel":"CLUSTERING","subscriptionTable":{"t":
        {"topic":"t","subString":"a","tagsSet":["a"],"codeSet":[97],"subVersion":1,"expressionType":"TAG"}}}"#,
    r#"{"clientID":"c","consumerDataSet":[{"groupName":"g","subscriptionDataSet":[{"topic":"t"}]}]}"#,
    r#"{"lockOKMQSet":[{"brokerName":"b","queueId":0,"topic":"t"}],"consumerIdList":["c"]}"#,
    r#"{"groupName":"g","retryQueueNums":1}"#,
];

fn main() -> io::Result<()> {
    let corpus = PathBuf::from(env::args_os().nth(1).expect("a folder"));
    let items = [item(b"one", PROPERTIES), item(b"two", b"")].concat();
    let with_codec = |between: &[u8]| -> io::Result<Vec<_>> {
        Ok(packed(&items)?.map(|(codec, body)| [&[codec], between, &body].concat()).into())
    };
    let seeds = [
        ("frame", [Encoding::Json, Encoding::Binary].map(framed).into()),
        ("json", BODIES.map(Vec::from).into()),
        ("messages", messages(&items)),
        ("batch", with_codec(&[0, 5, 0, 0, 0, 0, 0, 0, 0, 7])?),
        ("inflate", with_codec(&[])?),
        ("properties", vec![PROPERTIES.into()]),
    ];
    for (target, inputs) in seeds {
        let folder = corpus.join(format!("fuzz_{target}"));
        fs::create_dir_all(&folder)?;
        for (index, input) in inputs.iter().enumerate() {
            fs::write(folder.join(format!("seed-{index}")), input)?;
        }
    }
    Ok(())
}

fn framed(encoding: Encoding) -> Vec<u8> {
    let command = Command::request(11).text("topic", "t\u{1}").number("maxOffset", 7).with_remark("r").with_body("b");
    let mut wire = Vec::new();
    frame::encode(&Command { encoding, ..command }, &mut wire);
    wire
}

fn messages(items: &[u8]) -> Vec<Vec<u8>> {
    let plain = Record { topic: "topic", body: b"body", properties: PROPERTIES, ..Record::default() };
    let host = ([1_u16; 8], 1).into();
    let long = Record { topic: &"t".repeat(200), born_host: host, store_host: host, ..plain };
    let batch = Record { sys_flag: INNER_BATCH | NEEDS_UNWRAPPING, body: items, ..plain };
    [&plain, &long, &batch].map(|first| [first.encode(), plain.encode()].concat()).into()
}

fn item(body: &[u8], properties: &[u8]) -> Vec<u8> {
    [&[0; 16][..], &(body.len() as u32).to_be_bytes(), body, &(properties.len() as u16).to_be_bytes(), properties]
        .concat()
}

fn packed(body: &[u8]) -> io::Result<[(u8, Vec<u8>); 4]> {
    let mut lz4 = lz4_flex::frame::FrameEncoder::new(Vec::new());
    lz4.write_all(body)?;
    let mut zlib = flate2::write::ZlibEncoder::new(Vec::new(), flate2::Compression::default());
    zlib.write_all(body)?;
    Ok([(0, body.into()), (1, lz4.finish()?), (2, zstd::encode_all(body, 1)?), (3, zlib.finish()?)])
}
