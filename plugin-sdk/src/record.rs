//! One row of the table that describes a batch. The WIT gives its layout.

/// A stretch of the call's buffer.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Span {
    pub start: u32,
    pub length: u32,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Record {
    /// Its place in the batch.
    pub index: u32,
    pub topic: Span,
    pub broker: Span,
    pub id: Span,
    pub properties: Span,
    pub body: Span,
    pub queue: u32,
    pub attempt: u32,
    pub offset: u64,
    pub born_at: i64,
    pub stored_at: i64,
}

impl Record {
    #[inline]
    pub fn all(table: &[u8]) -> impl Iterator<Item = Record> {
        table.as_chunks::<8>().0.as_chunks::<9>().0.iter().zip(0..).map(|(row, index)| {
            let words = row.map(u64::from_le_bytes);
            let span = |index: usize| Span { start: words[index] as u32, length: (words[index] >> 32) as u32 };
            Record {
                index,
                topic: span(0),
                broker: span(1),
                id: span(2),
                properties: span(3),
                body: span(4),
                queue: words[5] as u32,
                attempt: (words[5] >> 32) as u32,
                offset: words[6],
                born_at: words[7] as i64,
                stored_at: words[8] as i64,
            }
        })
    }
}
