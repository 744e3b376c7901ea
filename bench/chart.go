package main

import (
	"fmt"
	"html"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// bar is Tailrace's ratio to the fastest framework in one workload.
type bar struct {
	system, workload string
	ratio            float64
}

var peerCell = regexp.MustCompile(`^(.+) [0-9.,]+ \(([0-9.,]+)×\)$`)

func barsOf(lines []string) (bars []bar) {
	for _, line := range lines {
		cells := cellsOf(line)
		if cells == nil {
			continue
		}
		system, name, _ := strings.Cut(cells[0], " ")
		if !slices.ContainsFunc(workloads, func(w workload) bool { return w.name == name }) {
			continue
		}
		least := math.Inf(1)
		for peer := range strings.SplitSeq(cells[3], ";") {
			if match := peerCell.FindStringSubmatch(strings.TrimSpace(peer)); match != nil && match[1] != "bare" {
				least = min(least, get(strconv.ParseFloat(strings.ReplaceAll(match[2], ",", ""), 64)))
			}
		}
		if least > 0 && !math.IsInf(least, 1) {
			bars = append(bars, bar{system, name, least})
		}
	}
	return bars
}

// drawChart draws bars that start at parity, on a scale of powers of two. The
// chart has its own background, so it is readable whatever the page's is.
func drawChart(bars []bar) string {
	const width, left, right, top, row, gap = 720, 190, 660, 48, 20, 12
	low, high := -1.0, 2.0
	for _, b := range bars {
		low, high = min(low, math.Floor(math.Log2(b.ratio))), max(high, math.Ceil(math.Log2(b.ratio)))
	}
	x := func(power float64) float64 { return left + (power-low)/(high-low)*(right-left) }

	var marks strings.Builder
	y := top - gap
	for i, b := range bars {
		if i == 0 || b.system != bars[i-1].system {
			y += gap
			fmt.Fprintf(&marks, `<text x="16" y="%d" font-weight="600">%s</text>`+"\n", y+14, html.EscapeString(b.system))
		}
		parity, end, class := x(0), x(math.Log2(b.ratio)), "ahead"
		if b.ratio < 1 {
			class = "behind"
		}
		fmt.Fprintf(&marks, `<text x="%d" y="%d" text-anchor="end">%s</text>`, left-16, y+14, b.workload)
		fmt.Fprintf(&marks, `<rect class="%s" x="%.1f" y="%d" width="%.1f" height="14"/>`, class, min(parity, end), y+3, max(1, math.Abs(end-parity)))
		fmt.Fprintf(&marks, `<text class="value" x="%.1f" y="%d">%s×</text>`+"\n", max(parity, end)+6, y+14, figure(b.ratio))
		y += row
	}

	var svg strings.Builder
	const title = "Tailrace's throughput ÷ that of the fastest tuned peer"
	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 %d %d" width="%[1]d" role="img" font-family="sans-serif" font-size="13">
<title>%[3]s</title>
<style>
.page{fill:#fff} text{fill:#1f2328} line{stroke:#d1d9e0} .parity{stroke:#1f2328} .ahead{fill:#0969da} .behind{fill:#bc4c00}
.value{stroke:#fff;stroke-width:4;paint-order:stroke}
@media (prefers-color-scheme:dark){.page{fill:#0d1117} text{fill:#f0f6fc} line{stroke:#3d444d} .parity{stroke:#f0f6fc} .ahead{fill:#4493f8} .behind{fill:#f0883e} .value{stroke:#0d1117}}
</style>
<rect class="page" width="100%%" height="100%%"/>
<text x="16" y="26" font-size="15" font-weight="600">%[3]s</text>
`, width, y+36, title)
	for power := low; power <= high; power++ {
		class := "grid"
		if power == 0 {
			class = "parity"
		}
		fmt.Fprintf(&svg, `<line class="%s" x1="%.1f" x2="%.1f" y1="%d" y2="%d"/>`, class, x(power), x(power), top-4, y+4)
		fmt.Fprintf(&svg, `<text x="%.1f" y="%d" text-anchor="middle">%g×</text>`+"\n", x(power), y+22, math.Exp2(power))
	}
	return svg.String() + marks.String() + "</svg>\n"
}
