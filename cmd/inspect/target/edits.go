package target

// Edits returns the edit distance between two DNS labels: how many bytes must be added, dropped, changed, or swapped
// with their neighbour. Only the first 63 bytes of b count.
func Edits(a, b string) int {
	const longest = 63
	b = b[:min(len(b), longest)]
	var rows [3][longest + 1]int // the last three of the table
	for j := range rows[0] {
		rows[0][j] = j
	}
	for i := range len(a) {
		earlier, above, row := &rows[(i+2)%3], &rows[i%3], &rows[(i+1)%3]
		row[0] = i + 1
		for j := range len(b) {
			row[j+1] = min(above[j], above[j+1], row[j]) + 1
			if a[i] == b[j] {
				row[j+1] = above[j]
			} else if i > 0 && j > 0 && a[i] == b[j-1] && a[i-1] == b[j] {
				row[j+1] = min(row[j+1], earlier[j-1]+1)
			}
		}
	}
	return rows[len(a)%3][len(b)]
}
