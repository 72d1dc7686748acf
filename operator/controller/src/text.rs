//! Makes what pods and stores have written fit for a condition or an event.

/// One line of at most `bytes`, with a store's XML reply reduced to its code and message.
pub(crate) fn plain(text: &str, bytes: usize) -> String {
    let mut text = text.to_owned();
    while let Some(start) = ["<?xml", "<Error>"].iter().filter_map(|tag| text.find(tag)).min() {
        // A reply that was cut short has no end.
        let end =
            text[start..].find("</Error>").map_or(text.len(), |at| start + at + "</Error>".len());
        let field = |name: &str| {
            let (_, rest) = text[start..end].split_once(&format!("<{name}>"))?;
            rest.split('<').next()
        };
        let summary =
            ["Code", "Message"].into_iter().filter_map(field).collect::<Vec<_>>().join(": ");
        text.replace_range(start..end, &summary);
    }
    let mut line = text.split_whitespace().collect::<Vec<_>>().join(" ");
    line.truncate(line.floor_char_boundary(bytes));
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stores_xml_becomes_its_code_and_message() {
        let reply = "403 Forbidden: <?xml version=\"1.0\"?>\n<Error><Code>InvalidAccessKeyId</Code>\
                     <Message>The key does not exist.</Message><HostId>dd90</HostId></Error> (s3)";
        let expected = "403 Forbidden: InvalidAccessKeyId: The key does not exist.";
        assert_eq!(plain(reply, 100), format!("{expected} (s3)"));
        assert_eq!(plain(reply.split("90<").next().unwrap(), 100), expected);
        assert_eq!(plain("a\n  bé", 4), "a b");
    }

    #[test]
    fn damaged_xml_still_becomes_one_short_line() {
        let reply = "403: <?xml?>\n<Error><Code>Dé</Code><Message>No\tkey</Message></Error> (s3)";
        let words = ["", "<", "<Error>", "</Error>", "<Code>", "<?xml", "Error>", "é", "\r"];
        for bytes in recogem_damage::damaged(reply.as_bytes(), &words, 3).take(2000) {
            let line = plain(&String::from_utf8_lossy(&bytes), 24);
            assert!(line.len() <= 24 && !line.contains(['\n', '\r']), "{line:?}");
            assert!(!line.contains("<Error>"), "{line:?}");
        }
    }
}
