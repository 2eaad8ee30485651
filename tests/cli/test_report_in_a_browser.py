"""The report in Chromium, used with a mouse at a desk and with a finger on a phone.

A page takes a second to load, so each is opened once for each device, and its tests share it.
"""

import itertools
import json
import math

import pytest

from tests import browser
from tests.reports import HOSTILE, report, write_run

pytestmark = pytest.mark.skipif(browser.CHROMIUM is None, reason="needs chromium on PATH")

DEVICES = {"desktop": (1280, 800), "phone": (390, 700)}
LONG = "a_very_long_name_" * 12


class Reader:
    """Does what a person can do, and reads what is on the screen. A chart goes by its title."""

    def __init__(self, tab):
        self.tab, self.ask = tab, tab.evaluate

    def settle(self):
        self.tab.next_frame()
        self.tab.wait_for("document.body.ariaBusy === 'false'")

    def box(self, element):
        self.ask(f"{element}.scrollIntoView({{block: 'center', inline: 'center'}})")
        self.settle()
        return self.ask(f"{element}.getBoundingClientRect().toJSON()")

    def click(self, selector, words=""):
        found = f"[...document.querySelectorAll({json.dumps(selector)})]"
        element = f"{found}.find((each) => each.textContent.includes({json.dumps(words)}))"
        box = self.box(element)
        self.ask("window.clicked = false; onclick = () => void (window.clicked = true)")
        self.tab.press(box["right"] - 5, box["y"] + box["height"] / 2)
        self.tab.wait_for("clicked")
        self.settle()

    def fill(self, name, value):
        self.ask(f"""{{
            const control = document.getElementById("{name}");
            control[control.type === "checkbox" ? "checked" : "value"] = {json.dumps(value)};
            control.dispatchEvent(new Event("input", {{bubbles: true}}));
        }}""")

    def texts(self, selector, inside="document"):
        found = f"[...{inside}.querySelectorAll({json.dumps(selector)})]"
        return self.ask(f"{found}.filter((e) => e.checkVisibility()).map((e) => e.textContent)")

    def titles(self):
        shown = "[...document.querySelectorAll('.chart:not([hidden]) h3')]"
        return self.ask(f"{shown}.map((each) => each.firstChild.textContent.replace(/ $/, ''))")

    def plot(self, title):
        heads = "[...document.querySelectorAll('.chart h3')]"
        head = f"{heads}.find((each) => each.firstChild.textContent === {json.dumps(title)})"
        self.box(plot := f"{head}.closest('.chart').querySelector('.plot')")
        return plot

    def ticks(self, title, axis):
        """They must not overprint."""
        labels = f"[...{self.plot(title)}.querySelectorAll('.{axis}tick text')]"
        boxes = self.ask(f"{labels}.map((each) => each.getBoundingClientRect().toJSON())")
        start, end = ("left", "right") if axis == "x" else ("top", "bottom")
        boxes.sort(key=lambda box: box[start])
        assert all(a[end] <= b[start] + 1 for a, b in itertools.pairwise(boxes))
        return self.ask(f"{labels}.map((each) => each.textContent)")

    def range(self, title, axis):
        shown = self.ask(f"{self.plot(title)}.layout.{axis}axis")
        return [10**end for end in shown["range"]] if shown["type"] == "log" else shown["range"]

    def colors(self, title):
        lines = f"[...{self.plot(title)}.querySelectorAll('.js-line')]"
        return self.ask(f"{lines}.map((line) => line.style.stroke)")

    def place(self, title, x, y):
        """On the screen, of a point on linear axes. `y` may be None, for halfway up."""
        (left, right), (low, high) = self.range(title, "x"), self.range(title, "y")
        box = self.ask(
            f"{self.plot(title)}.querySelector('.xy .nsewdrag').getBoundingClientRect().toJSON()"
        )
        up = 0.5 if y is None else (y - low) / (high - low)
        across = (x - left) / (right - left)
        return box["left"] + across * box["width"], box["bottom"] - up * box["height"]

    def zoom(self, title, start, end):
        left, right = self.range(title, "x")
        self.tab.drag(self.place(title, *start), self.place(title, *end))
        shown = f"{self.plot(title)}.layout.xaxis.range"
        self.tab.wait_for(f"{shown}[1] - {shown}[0] < {right - left}")

    def tooltip(self, x, y):
        self.ask("document.getElementById('tip').hidden = true")
        self.tab.point_at(x, y)
        self.tab.wait_for("!document.getElementById('tip').hidden")
        box = self.ask("document.getElementById('tip').getBoundingClientRect().toJSON()")
        assert 0 <= box["left"] < box["right"] <= self.ask("innerWidth")
        return self.texts("#tip > *")


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with browser.chromium(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


class Reading:
    @pytest.fixture(scope="class", params=DEVICES)
    @classmethod
    def opened(cls, request, tab, page):
        tab.open(page, *DEVICES[request.param], phone=request.param == "phone")

    @pytest.fixture
    def reader(self, opened, tab, page):
        yield (reader := Reader(tab))
        assert (
            reader.ask("document.documentElement.scrollWidth")
            <= DEVICES["phone" if tab.is_phone else "desktop"][0]
        )
        assert tab.problems() == []
        assert [url for url in tab.requests() if not url.startswith("data:")] == [page.as_uri()]
        reader.ask("""{
            document.getElementById("reset").click();
            for (const each of document.querySelectorAll("input"))
                each.type === "checkbox" ? (each.checked = each.defaultChecked) : (each.value = "");
        }""")
        reader.fill("axis", "step")


class TestOneRun(Reading):
    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, tmp_path_factory):
        rows = [
            {"_step": s, "_time": 1e9 + 0.6 * s, "train/loss": 1_000 / s + s % 2}
            | {"time/train/step": 0.004 * 100 ** (s / 1_000), "system/rss_bytes": s * 2**21}
            for s in range(1, 1_001)
        ]
        for step in (250, 500, 1_000):
            rows.append({"_step": step, HOSTILE: 3.0, LONG: step, "huge": (-1) ** step * 1.7e308})
            rows.append({"_step": step, **{f"layers/norm/{n}": n * step for n in range(1, 13)}})
            rows.append({"_step": step, f"layers/norm/{HOSTILE}": "NaN", "never": "NaN"})
        rows.append({"_step": 1, **{f"z{a}{b}": 1 for a in "abcdef" for b in "abcdefghij"}})
        phases = [{"rank": rank, "phases": {HOSTILE: 1.0}} for rank in (0, 1)]
        directory = write_run(
            tmp_path_factory.mktemp("one") / "a<b>&run",
            rows,
            [(HOSTILE, 750, HOSTILE)],
            status="failed",
            error={"type": "ValueError", "message": HOSTILE},
            config={HOSTILE: [HOSTILE]},
            environment={"torch": HOSTILE},
            diagnosis={
                "wall_s": 9.0,
                "parts": {HOSTILE: 9.0},
                "ranks": phases,
                "verdict": {"kind": "straggler", "text": HOSTILE, "rank": 1},
            },
        )
        return report(directory)

    def test_only_the_charts_in_view_are_drawn_and_text_stays_text(self, reader):
        assert len(reader.colors("loss")) == 2  # the points, and their means
        assert len(reader.titles()) > 60
        assert reader.ask("document.querySelectorAll('.js-plotly-plot').length") < 30
        assert reader.tooltip(*reader.place(HOSTILE, 500, 3)) == ["3", "step 500", HOSTILE]
        mark = reader.box(
            f"{reader.plot('never')}.querySelectorAll('.xy2 .trace')[1].querySelector('.point')"
        )
        told = reader.tooltip(mark["x"] + mark["width"] / 2, mark["y"] + mark["height"] / 2)
        assert told == [HOSTILE, "step 750", HOSTILE]
        assert reader.ask("document.title") == "a<b>&run · evbus report"
        for part in ("header", "#outcome", "#verdict", "#time", "#ranks", "#alerts", "#config"):
            assert HOSTILE in reader.texts(part)[0], part
        assert reader.ticks("layers/norm/*", "y")[-1].startswith("</scri")
        assert reader.ask("document.querySelectorAll('img, main a').length") == 0
        assert reader.ask("document.scripts.length") == 3

    def test_a_tooltip_has_its_value_first_and_a_mean_has_one_too(self, reader):
        assert reader.tooltip(*reader.place(LONG, 500, 500)) == ["500", "step 500", LONG]
        reader.zoom("loss", (1, None), (250, None))
        reader.zoom("loss", (2, None), (50, None))
        mean = sum(1_000 / step + step % 2 for step in range(1, 13)) / 12
        told = reader.tooltip(*reader.place("loss", 6.5, mean))
        assert told == [f"{mean:.5g}", "mean of steps 1 to 12", "train/loss"]

    def test_a_zoom_refits_y_and_lasts_until_it_is_reset(self, reader):
        whole = reader.range("loss", "x")
        reader.zoom("loss", (500, None), (800, None))
        zoomed = reader.range("loss", "x")
        assert zoomed == pytest.approx([500, 800], abs=10)
        assert reader.range("loss", "y") == pytest.approx([1.2, 3.1], abs=0.15)
        for control in ("#smooth", "#log"):
            reader.click(control)
            assert reader.range("loss", "x") == zoomed
        assert len(reader.colors("loss")) == 1
        assert reader.range("train step time", "x") == zoomed
        reader.click("#reset")
        assert reader.range("loss", "x") == whole

    def test_a_deep_zoom_shows_whole_steps(self, reader):
        for start, end in (250, 450), (320, 360), (340, 348), (343.2, 345.8):
            reader.zoom("loss", (start, None), (end, None))
        assert reader.ticks("loss", "x") == ["step 343", "344", "345", "346"]

    def test_axes_keep_their_units(self, reader):
        assert reader.ticks("rss_bytes", "y")[-2:] == ["1.5 GiB", "2 GiB"]
        assert reader.ticks("huge", "y")
        reader.click("#log")
        assert reader.ticks("train step time", "y") == [
            f"{time} ms" for time in (5, 10, 20, 50, 100, 200, 500)
        ]
        assert reader.ticks("rss_bytes", "y") == ["10 MiB", "100 MiB", "1,000 MiB"]
        reader.fill("axis", "time")
        assert {"0 min", "10 min"} <= set(reader.ticks("loss", "x"))

    def test_a_drag_down_scrolls_a_phone_and_zooms_y_at_a_desk(self, reader):
        start, end = reader.place("loss", 300, 800), reader.place("loss", 300, 200)
        scrolled, ranges = reader.ask("scrollY"), [reader.range("loss", axis) for axis in "xy"]
        reader.ask("window.ended = []; onpointerup = onpointercancel = (e) => ended.push(e.type)")
        reader.tab.drag(start, end)
        if reader.tab.is_phone:
            assert reader.ask("ended") == ["pointercancel"]  # the page left it to the browser
            reader.tab.wait_for(f"scrollY < {scrolled - 30}")
            assert [reader.range("loss", axis) for axis in "xy"] == ranges
        else:
            reader.click("#log")
            assert reader.range("loss", "y") == pytest.approx([200, 800], abs=15)

    def test_a_heat_map_follows_its_table_and_the_filter(self, reader):
        reader.fill("filter", "layers/norm/1*")
        assert reader.ticks("layers/norm/*", "y") == ["1", "10", "11", "12"]
        reader.click(".members button", "max")
        assert reader.texts(".members tbody th") == ["12", "11", "10", "1"]
        assert reader.ticks("layers/norm/*", "y") == ["12", "11", "10", "1"]
        told = reader.tooltip(*reader.place("layers/norm/*", 500, 1))
        assert told == ["5,500", "step 500", "layers/norm/11"]
        reader.click(".members button", "name")

    def test_the_filter_takes_titles_and_patterns_and_lasts_through_back(self, reader):
        for typed, titles in [
            ("Step Time", ["train step time"]),
            ("*/loss", ["loss"]),
            ("za[ab] sys*", ["zaa", "zab", "rss_bytes"]),
            ("[nothing", []),
        ]:
            reader.fill("filter", typed)
            assert reader.titles() == titles
            assert len(reader.texts("#unmatched")) == (not titles)
        assert reader.texts("#unmatched") == ["No chart's name or title matches [nothing."]
        reader.fill("filter", "")
        reader.click("#filter")
        reader.tab.call("Input.insertText", text="loss")
        reader.click("#log")
        reader.tab.leave_and_come_back()
        reader.tab.wait_for("document.querySelectorAll('.chart:not([hidden])').length === 1")
        assert reader.ask(f"{reader.plot('loss')}.layout.yaxis.type") == "log"


class TestSeveralRuns(Reading):
    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("several") / "sweep"
        for name, size, lr in ("a", 8, 0.1), ("b", 32, 1e-5), ("<i>c", 16, 0.02):
            rows = [
                {"_step": s, "val/loss": size / s, "time/train/step": 0.5}
                | {"rate/train/samples": 2 * size}
                for s in range(1, 11)
            ]
            write_run(folder / name, rows, config={"lr": lr, HOSTILE: HOSTILE + name})
        losses = enumerate([20, 1e9, math.nan], 1)
        rows = [{"_step": step, "val/loss": loss} for step, loss in losses]
        write_run(folder / "wild", rows, [("nonfinite", 3, "It is NaN")], config={"lr": 30})
        write_run(folder / "x", [], status="failed", error={"type": "E", "message": HOSTILE})
        write_run(folder / "y", [], status="interrupted")
        return report(folder)

    def test_the_table_shows_and_hides_runs_which_keep_their_colors(self, reader):
        dots = "[...document.querySelectorAll('.runs .dot')]"
        colors = reader.ask(f"{dots}.map((dot) => getComputedStyle(dot).backgroundColor)")
        assert reader.colors("val/loss") == colors[:4]
        assert reader.colors("train step time") == colors[:3]
        assert reader.range("val/loss", "y")[1] < 40  # the diverged run flattens no other
        reader.click(".runs label", "b")
        assert reader.colors("val/loss") == [*colors[:2], colors[3]]
        reader.click("#every")
        reader.click("#every")
        assert reader.colors("val/loss") == []
        reader.click(".runs label", "wild")
        assert reader.range("val/loss", "y")[1] > 1e9

    def test_the_table_sorts_numbers_as_numbers_with_the_missing_ones_last(self, reader):
        for column, order in [
            ("last val/loss", ["a", "<i>c", "b"]),
            ("last val/loss", ["b", "<i>c", "a"]),
            ("config lr", ["b", "<i>c", "a", "wild"]),
        ]:
            reader.click(".runs button", column)
            assert reader.texts(".runs tbody th")[: len(order)] == order

    def test_samples_as_the_axis_with_a_zoom_and_a_filter(self, reader):
        reader.fill("axis", "samples")
        reader.fill("filter", "val")
        assert reader.titles() == ["val/loss"]
        assert reader.texts("#lacking") == ["Not drawn, as they have no such x-axis: wild."]
        assert reader.range("val/loss", "x") == pytest.approx([8, 320], abs=5)
        told = reader.tooltip(*reader.place("val/loss", 128, 8))
        assert told == ["8", "step 4 · samples 128", "b · val/loss"]
        reader.zoom("val/loss", (200, None), (310, None))
        assert reader.range("val/loss", "y") == pytest.approx([3.2, 5.2], abs=0.15)

    def test_text_stays_text(self, reader):
        for part in ("#outcome", "#runs thead", "#runs tbody", "#config"):
            assert HOSTILE in reader.texts(part)[0], part
        assert reader.ask("document.querySelectorAll('img, main a, main i').length") == 0

    @pytest.mark.parametrize("scheme", ["dark", "light"])
    def test_every_pill_has_enough_contrast(self, reader, scheme):
        def luminance(color):
            parts = [c / 255 for c in color[:3]]
            red, green, blue = (
                c / 12.92 if c < 0.04 else ((c + 0.055) / 1.055) ** 2.4 for c in parts
            )
            return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

        feature = {"name": "prefers-color-scheme", "value": scheme}
        reader.tab.call("Emulation.setEmulatedMedia", features=[feature])
        pairs = reader.ask("""["good", "info", "warn", "bad"].map((tone) => {
            const pill = document.querySelector(".card .pill");
            const was = pill.className;
            pill.className = `pill ${tone}`;
            const { color, backgroundColor } = getComputedStyle(pill);
            pill.className = was;
            const card = getComputedStyle(pill.closest(".card")).backgroundColor;
            return [[color], [card, backgroundColor]].map((layers) => {
                const canvas = new OffscreenCanvas(1, 1).getContext("2d");
                for (canvas.fillStyle of layers) canvas.fillRect(0, 0, 1, 1);
                return [...canvas.getImageData(0, 0, 1, 1).data];
            });
        })""")
        for pair in pairs:
            dark, light = sorted(map(luminance, pair))
            assert light / dark >= 4.5, pair


class TestALateDivergence(Reading):
    @pytest.fixture(scope="class")
    @classmethod
    def page(cls, tmp_path_factory):
        folder = tmp_path_factory.mktemp("late") / "sweep"
        for name, losses in ("slow", [9, 8, 7, 6, 5]), ("fast", [9, 4, 1, 1e9, math.nan]):
            rows = [
                {"_step": step, "val/loss": loss, "reward": step - 2}
                for step, loss in enumerate(losses, 1)
            ]
            write_run(folder / name, rows)
        return report(folder)

    def test_the_sound_part_of_the_run_is_on_the_chart(self, reader):
        low, high = reader.range("val/loss", "y")
        assert low < 1
        assert 9 < high < 10

    def test_a_log_scale_hides_no_negative_value(self, reader):
        reader.fill("log", True)
        reader.tab.wait_for(f"{reader.plot('val/loss')}.layout.yaxis.type === 'log'")
        assert reader.range("reward", "y")[0] < -1
