package main

import (
	"fmt"
	"html"
	"strings"
)

// charted are the figures of the chart. Each has a linear scale of its own.
var charted = []figure{coldStart, warmStart, quietChange, slowestChange, churnCPU, steadyMemory, peakMemory}

// Lengths in pixels.
const (
	margin, labelWidth, columnWidth, longestBar = 16, 190, 330, 240
	headerHeight, barPitch, groupHeight         = 96, 16, 78
)

// canvas is SVG in the making.
type canvas struct{ strings.Builder }

func (c *canvas) box(x, y int, width float64, colour string) {
	fmt.Fprintf(c, `<rect x="%d" y="%d" width="%.1f" height="12" fill="%s"/>`+"\n", x, y, width, colour)
}

func (c *canvas) text(x, y int, weight, text string) {
	fmt.Fprintf(c, `<text x="%d" y="%d" font-weight="%s">%s</text>`+"\n", x, y+11, weight, html.EscapeString(text))
}

func (all *results) chart() string {
	shapes := all.thorough()
	width, height := margin+labelWidth+max(2, len(shapes))*columnWidth, headerHeight+len(charted)*groupHeight
	var c canvas
	fmt.Fprintf(&c, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13" fill="#222">
<title>nftproxy and kube-proxy side by side</title>
<rect width="%[1]d" height="%[2]d" fill="#fff"/>
`, width, height)
	for i, p := range peers {
		x := margin + i*(width-margin)/len(peers)
		c.box(x, margin, 12, p.colour)
		c.text(x+18, margin, "normal", p.title)
	}
	c.text(margin, margin+22, "normal", "Shorter is better. Each group of bars has a linear scale of its own.")
	for row, f := range charted {
		c.text(margin, headerHeight+row*groupHeight+barPitch, "normal", titles[f])
	}
	for column, s := range shapes {
		x := margin + labelWidth + column*columnWidth
		c.text(x, headerHeight-26, "bold", s.title())
		for row, f := range charted {
			c.bars(x, headerHeight+row*groupHeight, f, all.Runs[s])
		}
	}
	return c.String() + "</svg>\n"
}

// bars draws one figure of every peer. One that was given up is drawn to the time limit.
func (c *canvas) bars(x, y int, f figure, r runs) {
	longest := 0.0
	for _, p := range peers {
		longest = max(longest, r[p.name].atLeast(f))
	}
	for i, p := range peers {
		value := r[p.name].atLeast(f)
		if value == 0 {
			continue
		}
		length, weight := max(1, longestBar*value/longest), "normal"
		if p.isOurs() {
			weight = "bold"
		}
		c.box(x, y+i*barPitch, length, p.colour)
		c.text(x+int(length)+6, y+i*barPitch, weight, r[p.name].cell(f))
	}
}
