package kafka

import (
	"encoding/base64"
	"encoding/binary"
	"fmt"
	"slices"
	"sort"
	"strings"
)

// span is the offsets from start up to, and not including, end.
type span struct{ start, end int64 }

// offsetSet is ascending spans that do not touch.
type offsetSet []span

func (s *offsetSet) add(start, end int64) {
	if start >= end {
		return
	}
	spans := *s
	if last := len(spans) - 1; last >= 0 && spans[last].end == start { // Most offsets finish in order.
		spans[last].end = end
		return
	}
	first := sort.Search(len(spans), func(i int) bool { return spans[i].end >= start })
	last := first
	for ; last < len(spans) && spans[last].start <= end; last++ {
		start, end = min(start, spans[last].start), max(end, spans[last].end)
	}
	*s = slices.Replace(spans, first, last, span{start, end})
}

// firstAbsent returns the first offset from this one on that is not in the set.
func (s offsetSet) firstAbsent(offset int64) int64 {
	i := sort.Search(len(s), func(i int) bool { return s[i].end > offset })
	if i < len(s) && s[i].start <= offset {
		return s[i].end
	}
	return offset
}

func (s offsetSet) has(offset int64) bool { return s.firstAbsent(offset) != offset }

// absent counts the offsets in a range that are not in the set.
func (s offsetSet) absent(start, end int64) int {
	n := max(0, end-start)
	for _, present := range s {
		n -= max(0, min(present.end, end)-max(present.start, start))
	}
	return int(n)
}

// progress is what a group commits for a partition. Kafka's own offset is the
// first unfinished one, and the rest travels in the commit's metadata.
type progress struct {
	// finished includes everything before the offset.
	finished offsetSet
	// busy is set while deliveries may be under way, so whoever finds it set takes over from a crash.
	busy bool
	// lent counts the deliveries that are under way.
	lent int
}

func (p *progress) offset() int64 { return p.finished.firstAbsent(0) }

const (
	metadataFormat = "tailrace:1 %t %d "
	// metadataBytes fits Kafka's limit of 4096 once encoded. What is left out is delivered again after a restart.
	metadataBytes = 2900
)

// metadata writes the finished spans past the offset as alternating lengths of gaps and spans.
func (p *progress) metadata() string {
	var lengths []byte
	at := p.offset()
	for _, s := range p.finished {
		if s.start > at && len(lengths) < metadataBytes {
			lengths = binary.AppendVarint(binary.AppendVarint(lengths, s.start-at), s.end-s.start)
			at = s.end
		}
	}
	return fmt.Sprintf(metadataFormat, p.busy, p.lent) + base64.RawStdEncoding.EncodeToString(lengths)
}

// parseProgress takes only the offset from a commit that is not Tailrace's, or is damaged.
func parseProgress(offset int64, metadata string) progress {
	var plain, p progress
	plain.finished.add(0, offset)
	p.finished.add(0, offset)
	if _, err := fmt.Sscanf(metadata, strings.TrimSpace(metadataFormat), &p.busy, &p.lent); err != nil {
		return plain
	}
	lengths, err := base64.RawStdEncoding.DecodeString(metadata[strings.LastIndex(metadata, " ")+1:])
	if err != nil {
		return plain
	}
	for at, isGap := offset, true; len(lengths) > 0; isGap = !isGap {
		length, size := binary.Varint(lengths)
		if size <= 0 || length <= 0 || at+length < at {
			return plain
		}
		if !isGap {
			p.finished.add(at, at+length)
		}
		at, lengths = at+length, lengths[size:]
	}
	return p
}
