"""The playground in headless Chromium, against a tiny model."""

import json
import math
import re
import shutil
import threading
import time

import pytest

from tests.support.client import PATIENCE, byte_tokens, saying
from tests.support.models import TinyModel

playwright = pytest.importorskip("playwright.sync_api", reason="needs the Python package playwright")
expect = playwright.expect
expect.set_options(timeout=30_000)

CHAT = ("--chat-template", "chatml")
ENDLESS = {"n_predict": 10**9, "ignore_eos": True}
MARKUP = "<img src=x>&lt;"
PHONE = {"width": 360, "height": 640}


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("needs the Debian package chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-gpu", "--disable-quic"])


@pytest.fixture
def visit(browser):
    """Opens the page, which must then raise nothing, break no policy and ask for nothing outside its folder."""
    faults = []

    def open_page(server, mode, prefix="", **options):
        page, home = browser.new_page(**options), f"http://127.0.0.1:{server.port}{prefix}"
        page.on("pageerror", faults.append)
        page.on("console", lambda line: line.text.startswith("Failed to load resource") or faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(home) or faults.append(request.url))
        page.goto(f"{home}#{mode}")
        return page

    yield open_page
    for context in browser.contexts:
        context.close()
    assert not faults


def panel(page):
    return page.get_by_role("tabpanel")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def steer(page, fields):
    """Adds fields that the page has no controls for to its requests, and collects the bodies as it wrote them."""
    bodies = []

    def add_fields(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(bodies[-1] | fields))

    page.route(re.compile("/(completions?|infill)$"), add_fields)
    return bodies


def say(page, text):
    tokens = text if isinstance(text, list) else byte_tokens(text)
    return steer(page, saying(tokens) | {"n_predict": len(tokens)})


def run(page, name, ending="Reached the token limit"):
    with page.expect_response(lambda response: response.request.method == "POST"):
        button(page, name).click()
    expect(panel(page).get_by_role("status")).to_have_text(ending)
    return panel(page).locator(".output").last.text_content()


def complete(page, prompt="the", n_predict=6):
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Max tokens").fill(str(n_predict))
    return run(page, "Complete")


def send(page, message, **options):
    page.get_by_label("Message", exact=True).fill(message)
    return run(page, "Send", **options)


def test_completion_shows_the_answer_and_can_go_on_from_it(visit, server):
    page = visit(server, "completion")
    assert complete(page) == server.complete("the", n_predict=6)["content"]
    say(page, " more")
    run(page, "Complete")
    button(page, "Add to prompt").click()
    expect(page.get_by_label("Prompt")).to_have_value("the more")


def test_settings_start_as_the_servers_and_only_changes_are_sent(visit, serve):
    page = visit(serve("--top-k", 7, "--temp", 0.3, "-n", 3, "-a", "<b>pet</b>", "-c", 99), "completion")
    expect(page.locator("#model")).to_have_text("<b>pet</b> · 99-token context")
    for label, value in {"Top-k": "7", "Temperature": "0.3", "Max tokens": "3", "Seed": ""}.items():
        expect(page.get_by_label(label)).to_have_value(value)
    bodies = say(page, "abc")
    page.locator("#top_p-slider").fill("0.5")
    page.get_by_label("Seed").fill("0")
    page.get_by_label("Stop at").fill("\\n\\n\n\nbc\n")
    assert run(page, "Complete", "Reached a stop string") == "a"
    button(page, "Reset").click()
    assert run(page, "Complete") == "abc"
    changed, plain = bodies
    assert changed == plain | {"top_p": 0.5, "seed": 0, "stop": ["\n\n", "bc"]}
    assert not {"top_k", "temperature", "top_p", "seed", "stop"} & plain.keys()


def test_a_setting_that_is_no_number_is_pointed_out(visit, server):
    page = visit(server, "completion", viewport=PHONE)
    button(page, "Settings").click()
    page.get_by_label("Seed").press_sequentially("1e")
    button(page, "Settings").click()
    button(page, "Complete").click()
    expect(page.get_by_label("Seed")).to_be_focused()
    assert not page.locator(".output").count()


def test_infill_writes_between_the_halves(visit, server):
    page = visit(server, "infill")
    bodies = say(page, "1 +")
    page.get_by_label("Prefix").fill("x = (\n")
    page.get_by_label("Suffix").fill(" 2)")
    run(page, "Fill in")
    assert panel(page).locator(".sheet").text_content() == "x = (\n1 + 2)"
    assert {"input_prefix": "x = (\n", "input_suffix": " 2)"}.items() <= bodies[0].items()


@pytest.mark.parametrize("probabilities", [True, False])
@pytest.mark.parametrize(("mode", "name"), [("completion", "Complete"), ("infill", "Fill in"), ("chat", "Send")])
def test_markup_stays_text(visit, serve, mode, name, probabilities):
    page = visit(serve(*CHAT), mode)
    say(page, MARKUP)
    page.get_by_label("Token probabilities").set_checked(probabilities)
    panel(page).locator("textarea").first.fill(MARKUP)
    assert run(page, name) == MARKUP
    assert panel(page).locator(".scroller").text_content().count(MARKUP) == 2
    assert page.locator("main img").count() == 0
    assert "".join(page.locator(".token").all_text_contents()) == (MARKUP if probabilities else "")


def test_a_token_shows_its_probability_among_its_rivals(visit, server):
    page = visit(server, "completion")
    complete(page, n_predict=1)
    [token] = server.complete("the", n_predict=1, n_probs=5)["completion_probabilities"]
    page.locator(".token").hover()
    card = page.get_by_role("tooltip")
    shares = [f"{100 * math.exp(rival['logprob']):.1f}%" for rival in token["top_logprobs"]]
    expect(card.locator("li span")).to_have_text(shares)
    expect(card.locator("[aria-current=true] span")).to_have_text(shares[0])
    page.locator("h1").hover()
    expect(card).to_be_hidden()


def test_the_keyboard_reaches_modes_runs_and_tokens(visit, server):
    page = visit(server, "")
    say(page, "a ß")
    for key in ("Tab", "ArrowLeft", "ArrowLeft", "Control+Enter"):
        page.keyboard.press(key)
    expect(page.locator("#completion .token")).to_have_text(["a", " ", "ß"])
    page.keyboard.press("Tab")
    for key, spellings in [("ArrowRight", ["a"]), ("End", ["\\xc3", "\\x9f"]), ("ArrowLeft", ["·"])]:
        page.keyboard.press(key)
        expect(page.locator("#inspector [aria-current=true] code")).to_have_text(spellings)
    page.reload()
    expect(page.get_by_role("tab", selected=True)).to_have_text("Completion")


@pytest.mark.parametrize("by_key", [False, True])
def test_meters_are_live_and_stopping_frees_the_slot(visit, server, by_key):
    page = visit(server, "completion")
    steer(page, ENDLESS)
    with server.before_each_step(lambda: time.sleep(0.02)):
        button(page, "Complete").click()
        expect(page.locator("#slots-busy")).to_have_text("1 of 4 busy")
        expect(page.locator("#generation-speed")).to_have_text(re.compile(r"[1-9][\d.]* tok/s · \d\d+ tokens"))
        page.keyboard.press("Escape") if by_key else button(page, "Stop").click()
        expect(panel(page).get_by_role("status")).to_have_text("Stopped")
        expect(page.locator("#slots-busy")).to_have_text("0 of 4 busy")
    assert page.locator(".token").count()
    expect(button(page, "Complete")).to_be_visible()


def test_cache_hits_and_other_clients_slots_show(visit, serve):
    server = serve()
    page, length = visit(server, "completion"), len(server.tokenize("the and the", add_special=True))
    for hits in (0, length - 1):
        complete(page, "the and the")
        expect(page.locator("#cache-hits")).to_have_text(f"{hits} of {length}")
    with server.occupy(2):
        expect(page.locator("#slots .busy")).to_have_attribute("title", re.compile("Slot 2: busy"))


def test_long_output_is_followed_until_the_reader_scrolls_up(visit, serve):
    server, steps = serve("--draft-max", 0), threading.Semaphore(81)
    page = visit(server, "completion", viewport=PHONE)
    steer(page, saying("a\n") | {"n_predict": 121})
    pieces = page.locator(".token")
    with server.before_each_step(lambda: steps.acquire(timeout=PATIENCE)):
        button(page, "Complete").click()
        expect(pieces.nth(74)).to_be_in_viewport()
        expect(pieces.first).not_to_be_in_viewport()
        panel(page).locator(".scroller").hover()
        page.mouse.wheel(0, -(10**4))
        expect(pieces.first).to_be_in_viewport()
        steps.release(100)
        expect(page.locator("#generation-speed")).to_contain_text("121 tokens")
    expect(pieces.first).to_be_in_viewport()


def test_a_key_is_asked_for_and_kept_under_a_prefix(visit, serve):
    page = visit(serve("--api-key", "sé鑫cret", "--api-prefix", "/llm/v2"), "completion", "/llm/v2")
    expect(page.locator("#trouble")).to_have_text("This server needs an API key")
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.locator("#trouble")).to_have_text("Invalid API Key")
    page.get_by_label("API key").fill(" sé鑫cret ")
    page.keyboard.press("Enter")
    expect(page.locator("#banner")).to_be_hidden()
    page.reload()
    assert complete(page)


def test_the_page_waits_for_a_model_and_keeps_what_was_typed(visit, serve):
    server = serve("--top-k", 7)
    model, server.service.model = server.service.model, None
    page = visit(server, "completion")
    page.get_by_label("Top-p").fill("0.5")
    expect(page.locator("#trouble")).to_have_text("Loading model")
    server.service.model = model
    expect(page.locator("#banner")).to_be_hidden()
    expect(page.get_by_label("Top-k")).to_have_value("7")
    expect(page.get_by_label("Top-p")).to_have_value("0.5")


def test_no_slots_hides_only_their_meter(visit, serve):
    page = visit(serve("--no-slots"), "completion")
    assert complete(page)
    expect(page.locator("#slots-meter")).to_be_hidden()
    expect(page.locator("#banner")).to_be_hidden()


def test_refusals_come_in_the_servers_words(visit, serve):
    server = serve(model=TinyModel(markers=()))
    page = visit(server, "infill")
    button(page, "Fill in").click()
    refusal = server.request("/infill", {"input_prefix": "", "input_suffix": ""}).refusal(501, "not_supported_error")
    expect(panel(page).get_by_role("alert")).to_have_text(refusal)
    page.get_by_role("tab", name="Completion").click()
    page.get_by_label("Min-p").fill("2")
    button(page, "Complete").click()
    refusal = server.request("/completion", {"prompt": "a", "min_p": 2}).refusal(400)
    expect(panel(page).get_by_role("alert")).to_have_text(refusal)
    button(page, "Reset").click()
    assert complete(page)
    expect(panel(page).get_by_role("alert")).to_be_hidden()


def test_a_failure_during_a_stream_is_shown(visit, serve):
    def fail():
        raise RuntimeError("the step broke")

    server = serve()
    page = visit(server, "completion")
    with server.before_each_step(fail):
        button(page, "Complete").click()
        expect(panel(page).get_by_role("alert")).to_have_text(server.stream()[-1]["error"]["message"])


def test_a_server_that_dies_is_reported(visit, launch, tiny_model_file):
    server = launch("-m", tiny_model_file).ready()
    page = visit(server, "completion")
    steer(page, ENDLESS)
    button(page, "Complete").click()
    expect(page.locator(".token").first).to_be_attached()
    server.process.kill()
    expect(panel(page).get_by_role("alert")).to_have_text("The connection to the server was lost")
    expect(page.locator("#trouble")).to_have_text("The server cannot be reached")


@pytest.mark.parametrize("mode", ["chat", "completion", "infill"])
def test_a_phone_shows_everything_without_scrolling_sideways(visit, serve, mode):
    page = visit(serve(*CHAT, "-a", "long" * 40), mode, viewport=PHONE, has_touch=True, color_scheme="dark")
    steer(page, saying("ab") | {"n_predict": 80})
    panel(page).locator("textarea").first.fill("x" * 99)
    run(page, panel(page).locator(".primary").text_content())
    page.locator(".token").last.tap()
    for selector in ("#inspector", "main .primary:visible", "footer", "nav", "#settings-toggle"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=0.99)
    for box in (page.locator("html"), panel(page).locator(".scroller")):
        assert box.evaluate("box => box.scrollWidth <= box.clientWidth")


def test_chat_sends_its_history_and_can_retry_or_start_again(visit, serve):
    page = visit(serve(*CHAT), "chat")
    bodies = say(page, "ok")
    page.get_by_label("System message").fill("Be brief.")
    page.get_by_label("Message", exact=True).focus()
    for key in ("a", "Shift+Enter", "b", "Enter"):
        page.keyboard.press(key)
    expect(button(page, "Retry")).to_be_enabled()
    assert send(page, "two") == run(page, "Retry") == "ok"
    expect(page.locator(".user")).to_have_text(["a\nb", "two"])
    expect(page.locator("#cache-hits")).to_have_text(re.compile(r"^[1-9]\d+ of"))
    button(page, "New chat").click()
    send(page, "three")
    _, second, retried, fresh = ([tuple(message.values()) for message in body["messages"]] for body in bodies)
    assert second == retried == [("system", "Be brief."), ("user", "a\nb"), ("assistant", "ok"), ("user", "two")]
    assert fresh == [("system", "Be brief."), ("user", "three")]


def test_a_refused_message_goes_back_in_its_box(visit, serve):
    page = visit(serve(*CHAT, "-c", 64), "chat")
    page.get_by_label("Message", exact=True).fill("x" * 99)
    button(page, "Send").click()
    expect(panel(page).get_by_role("alert")).to_contain_text("exceeds the available context size (64 tokens)")
    expect(page.get_by_label("Message", exact=True)).to_have_value("x" * 99)
    assert not page.locator("article").count()


def test_reasoning_is_set_apart_from_the_answer(visit, serve):
    server = serve(*CHAT, model=TinyModel(markers=("<think>", "</think>")))
    page, (opening, closing) = visit(server, "chat"), server.tokenize("<think></think>")
    say(page, [opening, *byte_tokens("hß"), closing, *byte_tokens("ok")])
    assert send(page, "one") == "ok"
    expect(page.locator("details .output")).to_have_text("hß")
    page.locator("details .token").last.hover()
    expect(page.locator("#inspector [aria-current=true] code")).to_have_text(["\\xc3", "\\x9f"])
